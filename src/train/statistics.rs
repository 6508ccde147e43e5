//! Many numbers in a few, for a step's line of the metrics.

use serde_json::{Value, json};

pub fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (count, sum) = values.fold((0, 0.0), |(count, sum), value| (count + 1, sum + value));
    (count > 0).then(|| sum / f64::from(count))
}

/// Null if there are no values.
pub fn spread<T: Into<f64>>(values: impl Iterator<Item = T> + Clone) -> Value {
    let values = values.map(T::into);
    json!(mean(values.clone()).map(|centre| json!({
        "mean": centre,
        "std": mean(values.clone().map(|value| (value - centre).powi(2))).map(f64::sqrt),
        "min": values.clone().reduce(f64::min),
        "max": values.reduce(f64::max),
    })))
}
