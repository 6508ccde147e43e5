/* Calls the library as a model in C would, from several threads, and prints the tendencies column by column. */
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "temper_physics.h"

#define NCOL 3
#define NLEV 34
#define THREADS 4
#define CHECK(holds) \
    if (!(holds)) exit(fprintf(stderr, "line %d fails\n", __LINE__))

typedef struct {
    double s[NCOL][NLEV], q[NCOL][NLEV], rain[NCOL];
} Result;

static temper_physics *model;
static double s[NCOL][NLEV], q[NCOL][NLEV], sensible[NCOL], latent[NCOL], insolation[NCOL];

static int call(int nlev, Result *out) {
    return temper_physics_tendencies(model, NCOL, nlev, TEMPER_LEVELS_FASTEST, 900.0, *s, *q, sensible, latent,
                                     insolation, *out->s, *out->q, out->rain);
}

static void *work(void *out) {
    for (int repeat = 0; repeat < 200; repeat++) CHECK(call(NLEV, out) == TEMPER_OK);
    return NULL;
}

int main(void) {
    char message[200];
    CHECK(temper_physics_load("absent", &model) == TEMPER_BAD_FILE && model == NULL);
    CHECK(temper_physics_error(message, 7) > 7 && strcmp(message, "absent") == 0);
    CHECK(temper_physics_load("exported", &model) == TEMPER_OK);
    CHECK(temper_physics_levels(model) == NLEV && temper_physics_time_step(model) == 10800.0);
    for (int i = 0; i < NCOL; i++) {
        sensible[i] = 10 + i, latent[i] = 100 + 20 * i, insolation[i] = 400 * i;
        for (int k = 0; k < NLEV; k++) s[i][k] = 300 + 1.5 * k + i, q[i][k] = (33 - k) * (i + 3) / 8192.0;
    }

    pthread_t threads[THREADS];
    static Result results[THREADS];
    for (int t = 0; t < THREADS; t++) CHECK(pthread_create(&threads[t], NULL, work, &results[t]) == 0);
    for (int t = 0; t < THREADS; t++) CHECK(pthread_join(threads[t], NULL) == 0);

    CHECK(call(NCOL, results) == TEMPER_BAD_LEVELS);
    q[2][5] = NAN;
    CHECK(call(NLEV, results) == TEMPER_BAD_VALUE);
    temper_physics_error(message, sizeof message);
    CHECK(strstr(message, "`q` in column 2, level 5"));
    temper_physics_free(model);
    model = NULL;
    CHECK(call(NLEV, results) == TEMPER_BAD_ARGUMENT);

    for (int t = 1; t < THREADS; t++) CHECK(memcmp(results, &results[t], sizeof(Result)) == 0);
    for (size_t i = 0; i < sizeof(Result) / sizeof(double); i++) printf("%.17e\n", ((double *)results)[i]);
    return 0;
}
