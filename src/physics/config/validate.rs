//! The values that each key may have.

use super::settings::{DataSettings, ModelSettings, Settings};
use crate::config::FORMAT_VERSION;
use crate::physics::units::Quantity;
use crate::physics::variables::PerVariable;
use crate::util::error::RangeCheck;

fn is_positive(value: f64) -> bool {
    (1e-12..=1e6).contains(&value)
}

fn is_non_negative(value: f64) -> bool {
    (0.0..=1e6).contains(&value)
}

fn are_positive(values: PerVariable<f64>) -> bool {
    is_positive(values.s) && is_positive(values.q)
}

/// Returns whether `units` are absent, or convert to Temper's unit for `quantity` by a factor alone.
fn are_valid_units(units: Option<&str>, quantity: Quantity) -> bool {
    let Some(units) = units else { return true };
    quantity.conversion(units).is_some_and(|conversion| conversion.offset == 0.0)
}

impl DataSettings {
    pub(crate) fn range_checks(&self) -> Vec<RangeCheck<'static>> {
        let has_train = !self.train.files.is_empty();
        vec![
            RangeCheck::new("data.train", has_train, "a netCDF or .npz file, a prepared folder, or \"synthetic\""),
            RangeCheck::new("data.test_share", (0.0..1.0).contains(&self.test_share), "at least 0 and below 1"),
            RangeCheck::new(
                "data.validation_share",
                (0.0..1.0 - self.test_share).contains(&self.validation_share),
                "at least 0, and below 1 together with the test share",
            ),
            RangeCheck::new("data.window", (2..=10_000).contains(&self.window), "between 2 and 10000 states"),
            RangeCheck::new("data.stride", self.stride > 0, "at least 1"),
            RangeCheck::new("data.units.s", are_valid_units(self.units.s.as_deref(), Quantity::Heat), "K or J/kg"),
            RangeCheck::new("data.units.q", are_valid_units(self.units.q.as_deref(), Quantity::Water), "g/kg or kg/kg"),
        ]
    }
}

impl ModelSettings {
    fn range_checks(&self) -> Vec<RangeCheck<'static>> {
        vec![
            RangeCheck::new("model.hidden", (1..=16_384).contains(&self.hidden), "between 1 and 16384"),
            RangeCheck::new("model.output_scale", are_positive(self.output_scale), "two numbers above 0"),
            RangeCheck::new("model.relaxation_days", self.relaxation_days.is_none_or(is_positive), "above 0"),
            RangeCheck::new("model.substeps", (1..=1000).contains(&self.substeps), "between 1 and 1000"),
        ]
    }

    pub fn is_valid(&self) -> bool {
        self.range_checks().iter().all(|check| check.is_valid)
    }
}

impl Settings {
    pub(super) fn range_checks(&self) -> Vec<RangeCheck<'static>> {
        let Self { format_version, data, model, train, eval, .. } = self;
        let mut checks = data.range_checks();
        checks.extend(model.range_checks());
        checks.extend([
            RangeCheck::new("format_version", format_version.is_none_or(|version| version == FORMAT_VERSION), "1"),
            RangeCheck::new("train.epochs", train.epochs.is_none_or(is_positive), "above 0 and at most a million"),
            RangeCheck::new("train.batch_size", train.batch_size > 0, "at least 1"),
            RangeCheck::new("train.learning_rate", is_positive(train.learning_rate), "above 0"),
            RangeCheck::new(
                "train.max_grad_norm",
                is_non_negative(train.max_grad_norm),
                "above 0, or 0 for no clipping",
            ),
            RangeCheck::new("train.l2", train.l2.is_none_or(is_non_negative), "0 or more"),
            RangeCheck::new("train.noise", is_non_negative(train.noise), "0 or more"),
            RangeCheck::new("train.patience", train.patience != Some(0), "at least 1"),
            RangeCheck::new("eval.leads", eval.leads > 0, "at least 1"),
            RangeCheck::new("eval.long_run", (1..=1_000_000).contains(&eval.long_run), "between 1 and a million"),
            RangeCheck::new("eval.bounds", are_positive(eval.bounds), "two numbers above 0"),
        ]);
        checks
    }
}
