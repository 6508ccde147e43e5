//! What a loss returns: a scalar to differentiate, and values to log.

use burn::tensor::Tensor;
use burn::tensor::backend::AutodiffBackend;

/// The loss of one micro-batch, and its metrics.
///
/// The metrics stay on the device until the step ends. They are then combined over all micro-batches and ranks, and
/// written to `metrics.jsonl` under their names.
#[derive(Debug)]
pub struct LossOutput<B: AutodiffBackend> {
    /// What is differentiated.
    pub(crate) total: Tensor<B, 1>,
    pub(crate) metrics: Vec<Metric<B>>,
}

#[derive(Debug)]
pub struct Metric<B: AutodiffBackend> {
    pub name: String,
    pub reduction: Reduction,
    pub values: Tensor<B::InnerBackend, 1>,
    /// Multiplies the values on the host, in f64.
    pub weight: f64,
}

/// How the values of a step become an entry of `metrics.jsonl`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Reduction {
    /// The sum, divided by the step's denominator.
    Term,
    Mean,
    /// The mean, the standard deviation, the minimum and the maximum.
    Distribution,
    /// A distribution, as the element of this index in a list.
    DistributionInList(usize),
}

impl<B: AutodiffBackend> LossOutput<B> {
    /// Takes the *sum* of the micro-batch's losses, as a tensor of one element.
    ///
    /// Do not take a mean. The trainer divides by the [denominator](crate::StepBatch::new) of the whole step, so the
    /// gradient does not depend on how the step is divided into micro-batches or over ranks.
    pub fn new(loss_sum: Tensor<B, 1>) -> Self {
        Self { total: loss_sum.clone(), metrics: Vec::new() }.with_term("loss", loss_sum)
    }

    /// Adds `weight * loss_sum` to the loss, and logs `loss_sum` on its own as [`Self::with_term`] does.
    pub fn with_weighted_loss(mut self, name: &str, weight: f64, loss_sum: Tensor<B, 1>) -> Self {
        self.total = self.total + loss_sum.clone() * weight;
        self.metrics.push(Metric {
            name: "loss".to_owned(),
            reduction: Reduction::Term,
            values: loss_sum.clone().inner(),
            weight,
        });
        self.with_term(name, loss_sum)
    }

    /// Adds a sum to what is differentiated, but not to the `loss` that is logged. A sparse model's load-balancing loss
    /// needs no such call: the trainer adds it.
    pub fn with_auxiliary_loss(self, loss_sum: Tensor<B, 1>) -> Self {
        Self { total: self.total + loss_sum, ..self }
    }

    /// Logs the sum of `values` divided by the step's denominator, which puts it on the scale of the loss.
    pub fn with_term(self, name: &str, values: Tensor<B, 1>) -> Self {
        self.with_metric(name, Reduction::Term, values)
    }

    /// Logs the mean of `values`.
    pub fn with_mean(self, name: &str, values: Tensor<B, 1>) -> Self {
        self.with_metric(name, Reduction::Mean, values)
    }

    /// Logs the mean, the standard deviation, the minimum and the maximum of `values`.
    pub fn with_distribution(self, name: &str, values: Tensor<B, 1>) -> Self {
        self.with_metric(name, Reduction::Distribution, values)
    }

    /// Logs a list with one distribution for each tensor, such as for each of several heads.
    pub fn with_distributions(mut self, name: &str, list: Vec<Tensor<B, 1>>) -> Self {
        for (index, values) in list.into_iter().enumerate() {
            self = self.with_metric(name, Reduction::DistributionInList(index), values);
        }
        self
    }

    fn with_metric(mut self, name: &str, reduction: Reduction, values: Tensor<B, 1>) -> Self {
        self.metrics.push(Metric { name: name.to_owned(), reduction, values: values.inner(), weight: 1.0 });
        self
    }
}
