/* Column physics that Temper trained, for a host model in C or C++.
 *
 * Every function may be called from any thread, and threads may share one model. Work runs on the calling thread.
 * Nothing ends the process, and nothing is printed but the report of an internal fault, on standard error. */
#ifndef TEMPER_PHYSICS_H
#define TEMPER_PHYSICS_H

#ifdef __cplusplus
extern "C" {
#endif

typedef struct temper_physics temper_physics;

/* What the functions return. After any but TEMPER_OK the outputs are unchanged, and temper_physics_error says more. */
enum {
    TEMPER_OK = 0,
    TEMPER_BAD_ARGUMENT = 1, /* a null pointer, a negative count or an unknown layout */
    TEMPER_BAD_FILE = 2,     /* missing, damaged, or of a later format */
    TEMPER_BAD_LEVELS = 3,   /* nlev is not the model's */
    TEMPER_BAD_VALUE = 4,    /* an input is not finite, or cannot be in the stated units */
    TEMPER_INTERNAL = 5
};

/* The layout of the profiles: one of the first two, plus TEMPER_TOP_FIRST unless level 0 is the lowest. */
enum {
    TEMPER_LEVELS_FASTEST = 0,  /* x[ncol][nlev] in C, x(nlev, ncol) in Fortran */
    TEMPER_COLUMNS_FASTEST = 1, /* x[nlev][ncol] in C, x(ncol, nlev) in Fortran */
    TEMPER_TOP_FIRST = 2
};

/* Reads physics.safetensors, or the folder that has it. */
int temper_physics_load(const char *path, temper_physics **model);

/* No other thread may be using the model. Null is allowed. */
void temper_physics_free(temper_physics *model);

/* Both give 0 for a null model. The time step is that of training, in seconds. */
int temper_physics_levels(const temper_physics *model);
double temper_physics_time_step(const temper_physics *model);

/* Each level's pressure in Pa and its layer's mass in kg/m2, lowest first. */
int temper_physics_grid(const temper_physics *model, int nlev, double *pressure, double *layer_mass);

/* The tendencies of ncol columns for a step of dt seconds. The state is the one after the step's advection,
 * or the one before it if physics.json gives the scheme as euler.
 *
 *   s           profile  static energy over cp, K          ds_dt  profile  K/s
 *   q           profile  water, kg/kg                      dq_dt  profile  kg/kg/s
 *   sensible    ncol     upward surface flux, W/m2         rain   ncol     kg/m2/s; may be null
 *   latent      ncol     upward surface flux, W/m2
 *   insolation  ncol     at the top of the air, W/m2 */
int temper_physics_tendencies(const temper_physics *model, int ncol, int nlev, int layout, double dt,
                              const double *s, const double *q,
                              const double *sensible, const double *latent, const double *insolation,
                              double *ds_dt, double *dq_dt, double *rain);

/* Copies this thread's latest error, cut to fit and ended by 0, and returns its whole length. */
int temper_physics_error(char *message, int size);

#ifdef __cplusplus
}
#endif

#endif
