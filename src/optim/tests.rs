//! The searches on toy functions, and their updates against values worked out by other means.

use std::f64::consts::{E, TAU};

use super::evolution::{centred_ranks, refit_to_elites};
use super::*;
use crate::backend::tests::assert_close;

const SELECTION: CandidateSelection =
    CandidateSelection { lower_bound: -2.0, upper_bound: 2.0, moving_average: 0.0, reevaluate_best: true };
const SMOOTH_CEM: Strategy =
    Strategy::Cem { selection: CandidateSelection { moving_average: 0.5, ..SELECTION }, num_elites: 12, min_std: 0.01 };
const STRATEGIES: [Strategy; 3] =
    [Strategy::RandomShooting(SELECTION), SMOOTH_CEM, Strategy::Es { sigma: 0.05, learning_rate: 0.02 }];

fn fitness_of(score: f64) -> Fitness {
    Fitness { score, tie_break: None }
}

/// Each toy function has its minimum, 0, where every coordinate is 1.
fn sphere(x: &[f64]) -> f64 {
    x.iter().map(|x| (x - 1.0).powi(2)).sum()
}

fn rosenbrock(x: &[f64]) -> f64 {
    x.windows(2).map(|x| 100.0 * (x[1] - x[0] * x[0]).powi(2) + (1.0 - x[0]).powi(2)).sum()
}

fn ackley(x: &[f64]) -> f64 {
    let waves = x.iter().map(|x| (TAU * x).cos()).sum::<f64>() / x.len() as f64;
    20.0 + E - 20.0 * (-0.2 * (sphere(x) / x.len() as f64).sqrt()).exp() - waves.exp()
}

fn minimize(strategy: &Strategy, function: fn(&[f64]) -> f64, dimensions: usize, seed: u64) -> f64 {
    let value = |x: &[f32]| function(&x.iter().map(|&x| f64::from(x)).collect::<Vec<_>>());
    let search = EvolutionStrategy { strategy: strategy.clone(), population: 64, seed };
    let mut position = search.initial_position(vec![-1.0; dimensions]);
    for step in 1..=1000 {
        let fitness: Vec<_> = (0..64).map(|index| fitness_of(-value(&search.ask(&position, step, index)))).collect();
        search.tell(&mut position, step, &fitness);
    }
    value(&position.parameters)
}

#[test]
fn every_search_solves_the_toy_functions() {
    for seed in 0..3 {
        for (index, strategy) in STRATEGIES.into_iter().enumerate() {
            assert!(minimize(&strategy, sphere, 2, seed) < 1e-3, "strategy {index}");
            let valley = minimize(&strategy, rosenbrock, 2, seed);
            assert!(valley < 0.05, "strategy {index}: {valley}");
        }
        // Its nearest local minimum is 2.58. The noise of ES must be wide enough to see over the ripples.
        let wide = [STRATEGIES[0].clone(), SMOOTH_CEM, Strategy::Es { sigma: 0.7, learning_rate: 0.02 }];
        for (index, strategy) in wide.into_iter().enumerate() {
            assert!(minimize(&strategy, ackley, 2, seed) < 0.2, "strategy {index}");
        }
        for (index, strategy) in STRATEGIES.iter().enumerate().skip(1) {
            assert!(minimize(strategy, sphere, 20, seed) < 0.02, "strategy {index}");
        }
    }
}

#[test]
fn a_cem_update_matches_one_worked_out_by_hand() {
    // The elites' means are 0.5, 0.2 and 1, and their deviations over n - 1 are √0.13, √0.12 and 0.
    let elites = vec![vec![0.9, 0.0, 1.0], vec![0.2, 0.6, 1.0], vec![0.4, 0.0, 1.0]];
    let mut position = Position { parameters: vec![0.0; 3], mean: vec![0.1, 0.6, 0.2], spread: vec![0.5, 0.3, 0.1] };
    refit_to_elites(&mut position, elites, CandidateSelection { moving_average: 0.25, ..SELECTION }, 0.05);
    assert_close(&position.mean, &[0.4, 0.3, 0.8], 1e-6, "mean");
    assert_close(&position.spread, &[0.395_416_3, 0.334_807_6, 0.05], 1e-6, "deviation");
    assert_eq!(position.parameters, [0.9, 0.0, 1.0]);
}

#[test]
fn the_tie_break_picks_the_elites_too_and_none_loses_it() {
    let fitness = [(0.5, None), (0.5, Some(-3.0)), (0.9, Some(-9.0)), (0.5, Some(-1.0)), (0.1, Some(0.0))]
        .map(|(score, tie_break)| Fitness { score, tie_break });
    assert_eq!(ranking(&fitness), [2, 3, 1, 0, 4]);

    let search = EvolutionStrategy {
        strategy: Strategy::Cem { selection: SELECTION, num_elites: 2, min_std: 0.0 },
        population: 5,
        seed: 0,
    };
    let mut position = search.initial_position(vec![0.0]);
    assert_eq!(position.spread, [2.0]);
    let [first, second] = [2, 3].map(|index| search.ask(&position, 1, index)[0]);
    search.tell(&mut position, 1, &fitness);
    assert_eq!((position.parameters[0], position.mean[0]), (first, (first + second) / 2.0));
}

#[test]
fn equal_fitness_moves_no_search() {
    for (index, strategy) in STRATEGIES.into_iter().enumerate() {
        let search = EvolutionStrategy { strategy, population: 16, seed: 0 };
        let mut position = search.initial_position(vec![0.3, -0.7]);
        search.tell(&mut position, 1, &[fitness_of(0.5); 16]);
        assert_eq!(position.parameters, [0.3, -0.7], "strategy {index}");
    }
}

#[test]
fn shooting_keeps_to_its_bounds_and_its_moving_average() {
    let selection =
        CandidateSelection { lower_bound: 2.0, upper_bound: 3.0, moving_average: 0.75, reevaluate_best: false };
    let search = EvolutionStrategy { strategy: Strategy::RandomShooting(selection), population: 2, seed: 0 };
    let mut position = search.initial_position(vec![0.0; 50]);
    let winner = search.ask(&position, 1, 0);
    assert!(winner.iter().all(|value| (2.0..=3.0).contains(value)));
    search.tell(&mut position, 1, &[fitness_of(1.0), fitness_of(0.0)]);
    assert_eq!(position.parameters, winner.iter().map(|value| value / 4.0).collect::<Vec<_>>());
}

#[test]
fn es_mirrors_fresh_noise_and_heeds_only_ranks() {
    let search = EvolutionStrategy { strategy: STRATEGIES[2].clone(), population: 4, seed: 0 };
    let start = search.initial_position(vec![0.0; 6]);
    let [plus, minus, other] = [0, 1, 2].map(|index| search.ask(&start, 1, index));
    assert_eq!(plus, minus.iter().map(|value| -value).collect::<Vec<_>>());
    assert!(plus != other && plus != search.ask(&start, 2, 0) && plus[..3] != plus[3..]);

    assert_eq!(centred_ranks(&[7.0, 1.0, 1.0, 2.0, 1.5].map(fitness_of)), [0.5, -0.375, -0.375, 0.25, 0.0]);
    let [gentle, wild] = [[4.0, 1.0, 2.0, 3.0], [1e9, -5.0, 0.0, 0.1]].map(|scores| {
        let mut position = start.clone();
        search.tell(&mut position, 1, &scores.map(fitness_of));
        position
    });
    assert!(gentle == wild && gentle != start);
}
