//! One step of a gradient-free search: every candidate answers the same rows, all in one batch. Each rank takes some of
//! the candidates.

use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::step_metrics::{StepMetrics, distribution, mean};
use super::train_data::{StepInputs, TrainData};
use crate::adapter::ActiveAdapters;
use crate::backend::TransformerOps;
use crate::config::{self, Bounds, Config, MethodConfig};
use crate::data::Sample;
use crate::generate::{SchedulerConfig, generate_tokens, teacher_forced_per_adapter};
use crate::optim::{CandidateSelection, EvolutionStrategy, Fitness, NamedTensors, Position, Strategy, ranking};
use crate::task::{Grade, PromptSet, RolloutRequest, scores_with_failures};
use crate::util::error::{Error, Result};
use crate::util::monitor::StopOnlyMonitor;

/// Returns the search that a config asks for, or `None` for a method that follows gradients.
pub fn strategy_of(config: &Config) -> Option<EvolutionStrategy> {
    let selection = |bounds: Bounds, moving_average: f64, reevaluate_best: bool| CandidateSelection {
        lower_bound: bounds.low as f32,
        upper_bound: bounds.high as f32,
        moving_average: moving_average as f32,
        reevaluate_best,
    };
    let method = config.settings.method_config();
    let built_in = match &method {
        MethodConfig::Reinforce(_)
        | MethodConfig::Supervised(_)
        | MethodConfig::Ilql(_)
        | MethodConfig::Dpo(_)
        | MethodConfig::Distill(_) => return None,
        MethodConfig::RandomShooting(shooting) => {
            Strategy::RandomShooting(selection(shooting.bounds, shooting.moving_average, shooting.reevaluate_best))
        }
        MethodConfig::Cem(cem) => Strategy::Cem {
            selection: selection(cem.bounds, cem.moving_average, cem.reevaluate_best),
            num_elites: cem.num_elites(),
            min_std: cem.min_deviation as f32,
        },
        MethodConfig::Es(es) => {
            Strategy::Es { sigma: es.sigma as f32, learning_rate: config.settings.train.learning_rate }
        }
    };
    Some(EvolutionStrategy {
        strategy: config.search.clone().map_or(built_in, Strategy::Custom),
        population: method.search()?.population,
        seed: config.settings.seed,
    })
}

/// The fitness of all ranks' candidates.
struct PopulationFitness {
    fitness: Vec<Fitness>,
    /// The replies that broke the grader.
    num_ungraded: usize,
}

/// This rank's candidates, activated together.
struct Population<'a, B: TransformerOps> {
    inputs: &'a StepInputs<'a, B>,
    prompt_set: &'a PromptSet<'a>,
    active: ActiveAdapters<B>,
    size: usize,
}

pub fn step<B: TransformerOps>(
    inputs: &StepInputs<B>,
    search: &EvolutionStrategy,
    position: &mut Position,
) -> Result<StepMetrics> {
    let TrainData::Prompts(prompt_set) = inputs.data else { unreachable!("a search learns from prompts") };
    let population = Population::ask(inputs, prompt_set, search, position)?;
    let PopulationFitness { fitness, num_ungraded } = match inputs.settings.method.fitness {
        config::Fitness::Score => population.fitness_by_score()?,
        config::Fitness::Likelihood => population.fitness_by_likelihood()?,
    };
    let mut next = position.clone();
    search.tell(&mut next, inputs.step, &fitness);
    for vector in [&next.parameters, &next.mean, &next.spread] {
        check_vector(vector, position.parameters.len(), inputs.step)?;
    }
    *position = next;

    let winner = ranking(&fitness)[0];
    let best_score = fitness[winner].score;
    let tied_for_best = fitness.iter().filter(|fitness| fitness.score == best_score);
    let mut metrics = json!({
        "fitness": distribution(fitness.iter().map(|fitness| fitness.score)),
        "winner": winner,
        "log_likelihood": distribution(tied_for_best.filter_map(|fitness| fitness.tie_break)),
        "ungraded": (num_ungraded > 0).then_some(num_ungraded),
    });
    if let Strategy::Cem { .. } = search.strategy {
        metrics["cem_mean"] = distribution(position.mean.iter().copied());
        metrics["cem_deviation"] = distribution(position.spread.iter().copied());
    }
    let is_flat = fitness.iter().all(|other| *other == fitness[0]);
    let flat_reward_advice = is_flat.then(|| {
        format!(
            "every candidate scored {best_score:.3}. Try `method.fitness = \"likelihood\"`, more rows in a step, or wider \
             `method.bounds` or `method.sigma`."
        )
    });
    Ok(StepMetrics {
        metrics,
        status: format!("best fitness {best_score:.3}"),
        flat_reward_advice,
        ..StepMetrics::default()
    })
}

/// Refuses what a user's search returned, unless it is `len` finite numbers.
fn check_vector(vector: &[f32], len: usize, step: usize) -> Result<()> {
    if vector.len() == len && vector.iter().all(|value| value.is_finite()) {
        return Ok(());
    }
    let problem = format!("the search gave a vector that is not {len} finite numbers");
    Err(Error::failure(format!("step {step}"), problem, "correct the search, or take smaller steps"))
}

/// How one candidate did on one row.
#[derive(Serialize, Deserialize)]
struct RowResult {
    score: Option<f64>,
    mean_log_prob: f64,
}

impl<'a, B: TransformerOps> Population<'a, B> {
    fn ask(
        inputs: &'a StepInputs<'a, B>,
        prompt_set: &'a PromptSet<'a>,
        search: &EvolutionStrategy,
        position: &Position,
    ) -> Result<Self> {
        let step = inputs.step;
        let local_indices = inputs.pretrained.decoder.ranks.data.shard_range(search.population);
        let candidates: Vec<Vec<f32>> =
            local_indices.into_par_iter().map(|index| search.ask(position, step, index)).collect();
        let mut uploaded: Vec<NamedTensors<B>> = Vec::with_capacity(candidates.len());
        for candidate in candidates {
            check_vector(&candidate, position.parameters.len(), step)?;
            uploaded.push(inputs.adapter.upload(&candidate));
        }
        let active = if uploaded.is_empty() {
            ActiveAdapters::default()
        } else {
            inputs.adapter.activate_population(&uploaded.iter().collect::<Vec<_>>())
        };
        Ok(Self { inputs, prompt_set, active, size: uploaded.len() })
    }

    /// Ranks the candidates by the mean score of their greedy replies.
    fn fitness_by_score(&self) -> Result<PopulationFitness> {
        let StepInputs { pretrained, rows, .. } = *self.inputs;
        let prompt_set = self.prompt_set;
        let monitor = &StopOnlyMonitor(self.inputs.monitor);
        let mut requests = Vec::new();
        for adapter_id in 0..self.size as u32 {
            requests.extend(
                rows.iter().map(|&row| RolloutRequest { adapter_id, ..RolloutRequest::for_evaluation(row, 0) }),
            );
        }
        let should_stop = |reply: &[u32]| prompt_set.decode_config.should_stop(&pretrained.tokenizer, reply);
        let completions = generate_tokens(
            &pretrained.decoder,
            &self.active,
            &prompt_set.decode_config,
            &should_stop,
            SchedulerConfig::for_decoder(&pretrained.decoder),
            &prompt_set.requests(&requests),
            monitor,
        )?;
        let mean_log_probs: Vec<f64> =
            completions.iter().map(|completion| completion.log_prob / completion.token_ids.len() as f64).collect();
        let replies: Vec<_> =
            completions.into_iter().map(|completion| prompt_set.decode_completion(pretrained, completion)).collect();
        let grades = prompt_set.task.grade_local(&prompt_set.pair_with_examples(&requests, &replies), monitor)?;

        let local_results = grades
            .iter()
            .zip(mean_log_probs)
            .map(|(grade, mean_log_prob)| RowResult { score: grade.score, mean_log_prob });
        let results = pretrained.decoder.ranks.data.all_gather_objects(local_results.collect());
        let scores: Vec<Option<f64>> = results.iter().map(|result| result.score).collect();
        let num_ungraded = scores.iter().filter(|score| score.is_none()).count();
        if num_ungraded == scores.len() {
            Grade::check_any_scored(&prompt_set.examples[rows[0]], grades.iter())?;
        }

        let mut fitness = Vec::new();
        for (scores, results) in scores_with_failures(&scores).chunks(rows.len()).zip(results.chunks(rows.len())) {
            let right_replies = results.iter().zip(scores).filter(|(_, score)| **score > 0.0);
            let right_log_probs: Vec<f64> = right_replies.map(|(result, _)| result.mean_log_prob).collect();
            let tie_break = if prompt_set.decode_config.with_log_probs { mean(&right_log_probs) } else { None };
            fitness.push(Fitness { score: scores.iter().sum::<f64>() / rows.len() as f64, tie_break });
        }
        Ok(PopulationFitness { fitness, num_ungraded })
    }

    /// Ranks the candidates by the mean log-probability of the rows' reference replies.
    fn fitness_by_likelihood(&self) -> Result<PopulationFitness> {
        let StepInputs { settings, pretrained, rows, step, .. } = *self.inputs;
        let PromptSet { prompts, target_tokens, decode_config, .. } = self.prompt_set;
        let samples: Vec<Sample> =
            rows.iter().map(|&row| Sample::from_prompt_and_reply(&prompts[row], &target_tokens[row])).collect();
        let mut samples_by_adapter = Vec::new();
        for adapter_id in 0..self.size as u32 {
            samples_by_adapter.extend(samples.iter().map(|sample| (adapter_id, sample)));
        }
        let token_scores = teacher_forced_per_adapter(
            &pretrained.decoder,
            &self.active,
            &samples_by_adapter,
            decode_config.choices.as_ref(),
            settings.train.micro_batch_tokens(),
            &StopOnlyMonitor(self.inputs.monitor),
        )?;
        let log_probs: Vec<f64> =
            token_scores.iter().map(|scores| scores.iter().map(|score| f64::from(score.log_prob)).sum()).collect();
        if !log_probs.iter().all(|log_prob| log_prob.is_finite()) {
            let help = "start a new run with narrower `method.bounds` or a lower `method.sigma`";
            return Err(Error::diverged(format!("step {step}"), "a candidate's logits are not finite", help));
        }
        let local_means = log_probs.chunks(rows.len()).filter_map(mean).collect();
        let means = pretrained.decoder.ranks.data.all_gather_objects(local_means);
        let fitness = means.into_iter().map(|score| Fitness { score, tie_break: None }).collect();
        Ok(PopulationFitness { fitness, num_ungraded: 0 })
    }
}
