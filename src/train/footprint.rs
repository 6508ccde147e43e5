//! The memory that a run of a language model will take.

use super::course::Course;
use super::plan::Plan;
use crate::adapter::AdapterKind;
use crate::config::Settings;
use crate::memory::Estimate;
use crate::pretrained::ModelFiles;

pub fn of_training<'a>(
    estimate: Estimate<'a>,
    plan: &Plan,
    files: &ModelFiles,
    settings: &Settings,
    course: &Course,
    recompute: bool,
) -> Estimate<'a> {
    let (Settings { method, train, adapter, .. }, [longest, row]) = (settings, course.longest());
    let each = match course {
        Course::Reinforce(_) => method.samples,
        Course::Search(..) => method.population.div_ceil(files.ranks.data.size),
        Course::Supervised(..) | Course::Ilql(_) => 1,
    } as f64;
    let rows = course.order(train).size as f64 * each;
    let pass = (rows * row as f64).min(train.micro_batch_tokens.max(longest) as f64);
    // The state is four vectors, and the overlay, the gradient and a saved copy about two and a half more.
    // A candidate is one, and another in the overlay.
    let copies = 6.5 + if method.kind.is_search() { 2.0 * each } else { 0.0 };
    let estimate = estimate.adapting(plan.stretched());
    // A critic is half targets, which have neither moments nor a gradient.
    let of_critic = plan.critic.as_ref().map_or(0.0, |spec| 5.5 * spec.len() as f64);
    let estimate = estimate.holding(
        copies * (plan.size() - plan.partition(&files.architecture, &files.ranks).elsewhere() as f64) + of_critic,
    );
    let keeps_inputs = adapter.kind == AdapterKind::Lora || adapter.kind.is_dense();
    match course {
        Course::Search(..) => estimate.scoring(pass as usize).generating(rows, longest),
        Course::Reinforce(_) => estimate.training(pass, &plan.sites, keeps_inputs, recompute).generating(rows, longest),
        Course::Supervised(..) | Course::Ilql(_) => estimate.training(pass, &plan.sites, keeps_inputs, recompute),
    }
}
