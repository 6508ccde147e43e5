//! Numbers and rows out of JSON.

use serde_json::Value;

/// Parses each line of `text`.
pub fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Returns the value of `key` in each of `rows`.
pub fn column(rows: &[Value], key: &str) -> Vec<Value> {
    rows.iter().map(|row| row[key].clone()).collect()
}

#[track_caller]
pub fn number(value: &Value) -> f64 {
    let Some(number) = value.as_f64() else { panic!("{value} is not a number") };
    number
}

/// Returns the numbers of a JSON array.
pub fn numbers(array: &Value) -> Vec<f64> {
    array.as_array().unwrap().iter().map(number).collect()
}

/// Returns the largest absolute difference. It panics if the lists are empty, differ in length, or hold a NaN.
#[track_caller]
pub fn max_abs_diff(found: &[f64], expected: &[f64]) -> f64 {
    assert_eq!(found.len(), expected.len());
    assert!(!found.is_empty());
    assert!(!found.iter().chain(expected).any(|value| value.is_nan()));
    found.iter().zip(expected).map(|(found, expected)| (found - expected).abs()).fold(0.0, f64::max)
}
