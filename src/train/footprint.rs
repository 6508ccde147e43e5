//! The memory that a run of a language model will take.

use super::course::Course;
use super::plan::Plan;
use crate::adapter::AdapterKind;
use crate::config::{Config, Settings};
use crate::memory::Estimate;
use crate::pretrained::ModelFiles;

/// Tokens in a prompt and its reply, beyond which their length weighs more than their number.
const LONG_REPLY: f64 = 4096.0;

pub fn of_training<'a>(
    estimate: Estimate<'a>,
    plan: &Plan,
    files: &ModelFiles,
    config: &Config,
    course: &Course,
    recompute: bool,
) -> Estimate<'a> {
    let (Settings { method, train, adapter, .. }, [longest, row]) = (&config.settings, course.longest());
    let each = match course {
        Course::Reinforce(_) => method.samples,
        Course::Search(..) => method.population.div_ceil(files.ranks.data.size),
        Course::Supervised(..) | Course::Ilql(_) => 1,
    } as f64;
    let rows = course.order(train).size as f64 * each;
    let pass = (rows * row as f64).min(train.micro_batch_tokens.max(longest) as f64);
    let size = plan.size() - plan.partition(&files.architecture, &files.ranks).elsewhere() as f64;
    let due_to = |estimate: Estimate<'a>, key: &str, remedy| estimate.due_to(config.place(key), remedy);
    let mut estimate = estimate.adapting(plan.stretched());

    // The state is four vectors, and the overlay, the gradient and a saved copy about two and a half more.
    // The adapter that a run continues is another.
    let copies = 6.5 + f64::from(adapter.start.is_some());
    estimate = match adapter.kind {
        AdapterKind::Lora => due_to(estimate, "adapter.rank", "lower it, or adapt fewer layers"),
        _ => due_to(estimate, "adapter.kind", "train a smaller kind of adapter, or fewer layers"),
    };
    estimate = estimate.holding(copies * size);
    if let Some(spec) = &plan.critic {
        // A critic is half targets, which have neither moments nor a gradient.
        estimate = due_to(estimate, "method.head_size", "lower it").holding(5.5 * spec.len() as f64);
    }
    if method.kind.is_search() {
        // A candidate is one vector, and another in the overlay.
        estimate = due_to(estimate, "method.population", "lower it").holding(2.0 * each * size);
    }

    let pass_key = if longest > train.micro_batch_tokens { "train.max_length" } else { "train.micro_batch_tokens" };
    estimate = due_to(estimate, pass_key, "lower it");
    let keeps_inputs = adapter.kind == AdapterKind::Lora || adapter.kind.is_dense();
    estimate = match course {
        Course::Search(..) => estimate.scoring(pass as usize),
        _ => estimate.training(pass, &plan.sites, keeps_inputs, recompute),
    };
    let replies_key = match course {
        Course::Supervised(..) | Course::Ilql(_) => return estimate,
        _ if longest as f64 > rows.max(LONG_REPLY) => "task.max_new_tokens",
        _ if each < course.order(train).size as f64 => "train.batch_size",
        Course::Search(..) => "method.population",
        Course::Reinforce(_) => "method.samples",
    };
    due_to(estimate, replies_key, "lower it").generating(rows, longest)
}
