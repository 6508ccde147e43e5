//! Adding up needs for memory, and deciding which setting to name when they do not fit.

use indexmap::IndexMap;

use crate::backend::{DEVICE_MEMORY_ENV, GpuProfile};
use crate::util::available::{format_bytes, headroom};
use crate::util::error::{Error, Result};

/// The summary leaves out a need that is smaller than this, since it would be shown as 0.00 GB.
const MIN_LISTED_BYTES: f64 = 0.005e9;

/// A config key or flag that sets the size of a need, and how to change it.
#[derive(Clone, PartialEq)]
pub struct Setting {
    pub location: String,
    pub help: &'static str,
}

/// A precision that the weights could have in place of their present one.
pub struct LowerPrecision {
    pub name: &'static str,
    pub saved_bytes: f64,
}

/// Where a refusal points, and what it advises.
struct Remedy<'a> {
    location: &'a str,
    help: String,
}

struct Need {
    name: &'static str,
    bytes: f64,
    /// This is `None` if the size follows from the model alone.
    setting: Option<Setting>,
}

/// A list of needs for memory. Its peak is the sum of the resident needs and of the largest phase.
#[derive(Default)]
pub struct MemoryBudget {
    /// What is allocated throughout the work.
    resident: Vec<Need>,
    /// What is allocated only during one phase of the work. No two phases overlap.
    phases: Vec<Need>,
    /// The largest single tensor that any need consists of. It must fit a GPU's buffers, and decides the allocator's slack.
    largest_tensor: Option<Need>,
    /// The setting to which the needs that are added next are attributed.
    pub current_setting: Option<Setting>,
}

impl MemoryBudget {
    /// Adds to the need of this `name` and the current setting, if there is one already.
    pub fn add_resident(&mut self, name: &'static str, bytes: f64) {
        if let Some(need) =
            self.resident.iter_mut().find(|need| need.name == name && need.setting == self.current_setting)
        {
            need.bytes += bytes;
            return;
        }
        self.resident.push(Need { name, bytes, setting: self.current_setting.clone() });
    }

    pub fn add_phase(&mut self, name: &'static str, bytes: f64) {
        self.phases.push(Need { name, bytes, setting: self.current_setting.clone() });
    }

    /// Records the size of one tensor, which is a part of some need.
    pub fn add_tensor(&mut self, name: &'static str, bytes: f64) {
        if bytes > self.largest_tensor_bytes() {
            self.largest_tensor = Some(Need { name, bytes, setting: self.current_setting.clone() });
        }
    }

    fn largest_tensor_bytes(&self) -> f64 {
        self.largest_tensor.as_ref().map_or(0.0, |tensor| tensor.bytes)
    }

    pub fn peak_bytes(&self) -> f64 {
        self.needs_at_peak().iter().map(|need| need.bytes).sum()
    }

    /// Returns what a GPU's allocator may hold beyond the peak.
    pub fn allocator_slack_bytes(&self, gpu: GpuProfile) -> f64 {
        gpu.allocator_slack_bytes(self.largest_tensor_bytes())
    }

    pub fn resident_bytes(&self) -> f64 {
        self.resident.iter().map(|need| need.bytes).sum()
    }

    /// Returns a summary of the peak, or an error if the peak is more than the host has available.
    ///
    /// The error names the setting behind the largest need. If the model is too large by itself, it names
    /// `model_location`, the key or flag that gave the model.
    pub fn check_on_host(&self, model_location: &str, precisions: &[LowerPrecision]) -> Result<String> {
        let needs = self.needs_at_peak();
        let total_bytes: f64 = needs.iter().map(|need| need.bytes).sum();
        let summary = summarize(total_bytes, &needs, "memory");
        let headroom = match headroom()? {
            Some(headroom) if total_bytes > headroom.bytes => headroom,
            _ => return Ok(summary),
        };
        let Remedy { location, help } = remedy(&needs, headroom.bytes, model_location, precisions);
        Err(headroom.error_for_need(location, "the work", summary, &help))
    }

    /// Returns an error if one tensor would exceed the GPU's largest buffer.
    pub fn check_largest_tensor(&self, gpu: GpuProfile, model_location: &str) -> Result<()> {
        let Some(Need { name, bytes, setting }) = &self.largest_tensor else { return Ok(()) };
        if *bytes <= gpu.max_tensor_bytes() {
            return Ok(());
        }
        let model = Setting { location: model_location.to_owned(), help: "use a smaller model" };
        let Setting { location, help } = setting.as_ref().unwrap_or(&model);
        let limit = format_bytes(gpu.max_tensor_bytes());
        let problem = format!("{name} would take {}, but the GPU's largest buffer has {limit}", format_bytes(*bytes));
        Err(Error::input(location, problem, *help))
    }

    /// Does for a GPU what [`Self::check_on_host`] does. Nothing is refused if its `free_bytes` are not known.
    pub fn check_on_device(
        &self,
        gpu: GpuProfile,
        free_bytes: Option<f64>,
        model_location: &str,
        precisions: &[LowerPrecision],
    ) -> Result<String> {
        let allocator = Need { name: "allocator", bytes: self.allocator_slack_bytes(gpu), setting: None };
        let mut needs = self.needs_at_peak();
        needs.push(&allocator);
        let total_bytes: f64 = needs.iter().map(|need| need.bytes).sum();
        let summary = summarize(total_bytes, &needs, "the GPU's memory");
        let Some(free_bytes) = free_bytes.filter(|&free_bytes| total_bytes > free_bytes) else { return Ok(summary) };

        let Remedy { location, help } = remedy(&needs, free_bytes, model_location, precisions);
        let problem = format!("the work needs {summary}, but only {} is free there", format_bytes(free_bytes.max(0.0)));
        Err(Error::input(location, problem, format!("{help}; {DEVICE_MEMORY_ENV} overrides the amount available")))
    }

    fn needs_at_peak(&self) -> Vec<&Need> {
        let mut needs: Vec<&Need> = self.resident.iter().collect();
        if let Some(largest_phase) = self.phases.iter().max_by(|a, b| a.bytes.total_cmp(&b.bytes)) {
            needs.push(largest_phase);
        }
        needs
    }
}

/// Returns a phrase such as "about 1.2 GB of memory (weights 0.42, training 0.80)".
fn summarize(total_bytes: f64, needs: &[&Need], memory_name: &str) -> String {
    let mut bytes_by_name = IndexMap::<String, f64>::new();
    for need in needs {
        *bytes_by_name.entry(need.name.to_string()).or_default() += need.bytes;
    }
    bytes_by_name.retain(|_, bytes| *bytes >= MIN_LISTED_BYTES);
    let listed: Vec<String> = bytes_by_name.iter().map(|(name, bytes)| format!("{name} {:.2}", bytes / 1e9)).collect();
    format!("about {:.1} GB of {memory_name} ({})", total_bytes / 1e9, listed.join(", "))
}

/// Advises the first of `precisions` in which the needs would fit, and what else would make them smaller.
fn remedy<'a>(
    needs: &[&'a Need],
    available_bytes: f64,
    model_location: &'a str,
    precisions: &[LowerPrecision],
) -> Remedy<'a> {
    let total_bytes: f64 = needs.iter().map(|need| need.bytes).sum();
    let setting = setting_to_lower(needs, available_bytes);
    let location = setting.map_or(model_location, |setting| &setting.location);
    let help = setting.map_or("use a smaller model", |setting| setting.help);
    let bytes_in = |precision: &LowerPrecision| total_bytes - precision.saved_bytes;

    if let Some(fitting) = precisions.iter().find(|precision| bytes_in(precision) <= available_bytes) {
        let in_precision = format!("use precision {}, which needs {}", fitting.name, format_bytes(bytes_in(fitting)));
        let help = if setting.is_some() {
            format!("{help}; or {in_precision}")
        } else {
            format!("{in_precision}, or a smaller model")
        };
        return Remedy { location, help };
    }
    match precisions.last() {
        Some(lowest) if setting.is_none() => {
            let help =
                format!("{help}, since the work needs {} even in {}", format_bytes(bytes_in(lowest)), lowest.name);
            Remedy { location, help }
        }
        _ => Remedy { location, help: help.to_owned() },
    }
}

/// Returns the setting behind the largest need that has one, or `None` if the model does not fit by itself.
fn setting_to_lower<'a>(needs: &[&'a Need], available_bytes: f64) -> Option<&'a Setting> {
    let model_bytes: f64 = needs.iter().filter(|need| need.setting.is_none()).map(|need| need.bytes).sum();
    if model_bytes > available_bytes {
        return None;
    }
    let largest = needs.iter().filter(|need| need.setting.is_some()).max_by(|a, b| a.bytes.total_cmp(&b.bytes))?;
    largest.setting.as_ref()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn budget() -> MemoryBudget {
        let mut budget = MemoryBudget::default();
        budget.add_resident("weights", 1e9);
        budget.current_setting = Some(Setting { location: "adapter.rank".into(), help: "lower it" });
        budget.add_resident("adapters", 1e6);
        budget.add_phase("scoring", 2e9);
        budget.current_setting = Some(Setting { location: "train.max_length".into(), help: "lower it" });
        budget.add_phase("training", 3e9);
        budget
    }

    #[test]
    fn the_peak_counts_only_the_largest_phase() {
        let budget = budget();
        let needs = budget.needs_at_peak();
        let total_bytes = needs.iter().map(|need| need.bytes).sum();
        assert_eq!(summarize(total_bytes, &needs, "memory"), "about 4.0 GB of memory (weights 1.00, training 3.00)");
    }

    #[test]
    fn a_refusal_names_the_most_exact_precision_that_fits() {
        let mut budget = MemoryBudget::default();
        budget.add_resident("weights", 16e9);
        let precisions =
            [LowerPrecision { name: "int8", saved_bytes: 8e9 }, LowerPrecision { name: "int4", saved_bytes: 11e9 }];
        let help = |available_bytes| remedy(&budget.needs_at_peak(), available_bytes, "--model", &precisions).help;
        assert_eq!(help(9e9), "use precision int8, which needs 8.0 GB, or a smaller model");
        assert_eq!(help(7e9), "use precision int4, which needs 5.0 GB, or a smaller model");
        assert_eq!(help(4e9), "use a smaller model, since the work needs 5.0 GB even in int4");
    }

    #[test]
    fn the_largest_need_is_blamed_unless_the_model_alone_is_too_large() {
        let budget = budget();
        let needs = budget.needs_at_peak();
        assert_eq!(setting_to_lower(&needs, 2e9).unwrap().location, "train.max_length");
        assert!(setting_to_lower(&needs, 0.5e9).is_none());
    }
}
