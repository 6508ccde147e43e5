//! A step of a search: every candidate answers the same rows, all in one batch. Each rank takes some of the candidates.

use rayon::prelude::*;
use serde_json::json;

use super::statistics::{mean, spread};
use super::{Lesson, Step};
use crate::adapter::Overlay;
use crate::backend::Kernels;
use crate::config::{self, Config, MethodKind};
use crate::data::Sample;
use crate::error::{Error, Result};
use crate::generate::{Limits, complete, scores_by_member};
use crate::monitor::{Monitor, Nested};
use crate::search::{Fitness, Position, Searcher, Selection, Strategy, ranking};
use crate::task::{Draw, Exam, Verdict, scores_with_failures};

/// `None` for a method that follows gradients.
pub fn search(config: &Config) -> Option<Searcher> {
    let (settings, method) = (&config.settings, &config.settings.method);
    let selection = Selection {
        bounds: method.bounds.map(|bound| bound as f32),
        moving_average: method.moving_average as f32,
        reevaluate_best: method.reevaluate_best,
    };
    let strategy = match method.kind {
        MethodKind::Reinforce | MethodKind::Supervised | MethodKind::Ilql => return None,
        MethodKind::RandomShooting => Strategy::RandomShooting(selection),
        MethodKind::Cem => {
            Strategy::Cem { selection, elites: method.elites(), min_deviation: method.min_deviation as f32 }
        }
        MethodKind::Es => Strategy::Es { sigma: method.sigma as f32, rate: settings.train.learning_rate },
    };
    let strategy = config.search.clone().map_or(strategy, Strategy::Custom);
    Some(Searcher { strategy, population: method.population, seed: settings.seed })
}

pub fn step<B: Kernels>(
    lesson: &Lesson<B>,
    exam: &Exam,
    search: &Searcher,
    position: &mut Position,
    monitor: &dyn Monitor,
) -> Result<Step> {
    let own = lesson.model.decoder.ranks.data.part(search.population);
    let candidates: Vec<Vec<f32>> = own.into_par_iter().map(|index| search.ask(position, lesson.step, index)).collect();
    let len = position.parameters.len();
    check_vectors(&candidates, len, lesson.step)?;
    let (members, flat) = (candidates.len(), Vec::from_iter(candidates.iter().map(Vec::as_slice)));
    let overlay = if members > 0 { lesson.space.population(&flat) } else { Overlay::default() };
    drop(candidates);
    let (fitness, ungraded) = match lesson.settings.method.fitness {
        config::Fitness::Score => by_score(lesson, exam, &overlay, members, monitor)?,
        config::Fitness::Likelihood => (by_likelihood(lesson, exam, &overlay, members, monitor)?, 0),
    };
    let mut next = position.clone();
    search.tell(&mut next, lesson.step, &fitness);
    check_vectors([&next.parameters, &next.mean, &next.spread], len, lesson.step)?;
    *position = next;

    let winner = ranking(&fitness)[0];
    let best = fitness[winner].score;
    let tied = fitness.iter().filter(|fitness| fitness.score == best);
    let mut statistics = json!({
        "fitness": spread(fitness.iter().map(|fitness| fitness.score)),
        "winner": winner,
        "log_likelihood": spread(tied.filter_map(|fitness| fitness.tie_break)),
        "ungraded": (ungraded > 0).then_some(ungraded),
    });
    if let Strategy::Cem { .. } = search.strategy {
        statistics["cem_mean"] = spread(position.mean.iter().copied());
        statistics["cem_deviation"] = spread(position.spread.iter().copied());
    }
    let diagnosis = fitness.iter().all(|other| *other == fitness[0]).then(|| {
        format!("every candidate scored {best:.3}. Try `method.fitness = \"likelihood\"`, more rows in a step, or wider `method.bounds` or `method.sigma`.")
    });
    Ok(Step { statistics, status: format!("best fitness {best:.3}"), diagnosis })
}

fn check_vectors<'a>(vectors: impl IntoIterator<Item = &'a Vec<f32>>, len: usize, step: usize) -> Result<()> {
    if vectors.into_iter().all(|vector| vector.len() == len && vector.iter().all(|value| value.is_finite())) {
        return Ok(());
    }
    let problem = format!("the search gave a vector that is not {len} finite numbers");
    Err(Error::failure(format!("step {step}"), problem, "correct the search, or take smaller steps"))
}

/// The mean score of greedy replies, and how many the grader failed on.
fn by_score<B: Kernels>(
    lesson: &Lesson<B>,
    exam: &Exam,
    overlay: &Overlay<B>,
    members: usize,
    monitor: &dyn Monitor,
) -> Result<(Vec<Fitness>, usize)> {
    let Lesson { model, rows, .. } = *lesson;
    let draws: Vec<Draw> = (0..members as u32)
        .flat_map(|member| rows.iter().map(move |&row| Draw { member, ..Draw::judged(row, 0) }))
        .collect();
    let (limits, stops) =
        (Limits::for_model(&model.decoder.architecture), |reply: &[u32]| exam.rules.stops(&model.tokenizer, reply));
    let completions =
        complete(&model.decoder, overlay, &exam.rules, &stops, limits, &exam.requests(&draws), &Nested(monitor))?;
    let per_token = Vec::from_iter(completions.iter().map(|own| own.log_prob / own.token_ids.len() as f64));
    let replies = Vec::from_iter(completions.into_iter().map(|completion| exam.as_reply(model, completion)));
    let verdicts = exam.task.verdicts(&exam.pairs(&draws, &replies), &Nested(monitor))?;
    let own = verdicts.iter().map(|verdict| verdict.score).zip(per_token);
    let (scores, likelihoods): (Vec<Option<f64>>, Vec<f64>) =
        model.decoder.ranks.data.gather(own.collect()).into_iter().unzip();
    if scores.iter().all(Option::is_none) {
        Verdict::check_some(&exam.examples[rows[0]], verdicts.iter())?;
    }
    let ungraded = scores.iter().filter(|score| score.is_none()).count();
    let scores = scores_with_failures(&scores);

    let mut fitness = Vec::new();
    for (scores, likelihoods) in scores.chunks(rows.len()).zip(likelihoods.chunks(rows.len())) {
        let of_right_replies = (0..rows.len()).filter(|&row| scores[row] > 0.0).map(|row| likelihoods[row]);
        let tie_break = mean(of_right_replies).filter(|_| exam.rules.with_log_probs);
        fitness.push(Fitness { score: scores.iter().sum::<f64>() / rows.len() as f64, tie_break });
    }
    Ok((fitness, ungraded))
}

/// The mean log-probability of the rows' reference answers.
fn by_likelihood<B: Kernels>(
    lesson: &Lesson<B>,
    exam: &Exam,
    overlay: &Overlay<B>,
    members: usize,
    monitor: &dyn Monitor,
) -> Result<Vec<Fitness>> {
    let Lesson { model, rows, settings, .. } = *lesson;
    let (choices, budget) = (exam.rules.choices.as_ref(), settings.train.micro_batch_tokens);
    let samples = Vec::from_iter(rows.iter().map(|&row| Sample::of_reply(&exam.prompts[row], &exam.references[row])));
    let all = Vec::from_iter((0..members as u32).flat_map(|member| samples.iter().map(move |sample| (member, sample))));
    let scores = scores_by_member(&model.decoder, overlay, &all, choices, budget, &Nested(monitor))?;
    let log_probs = Vec::from_iter(scores.iter().map(|own| own.iter().map(|one| f64::from(one.log_prob)).sum::<f64>()));
    if !log_probs.iter().all(|log_prob| log_prob.is_finite()) {
        let remedy = "start a new run with narrower `method.bounds` or a lower `method.sigma`";
        return Err(Error::diverged(format!("step {}", lesson.step), "a candidate's logits are not finite", remedy));
    }
    let own = log_probs.chunks(rows.len()).map(|own| own.iter().sum::<f64>() / rows.len() as f64);
    Ok(model
        .decoder
        .ranks
        .data
        .gather(own.collect())
        .into_iter()
        .map(|score| Fitness { score, tie_break: None })
        .collect())
}
