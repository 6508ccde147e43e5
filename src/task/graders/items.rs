//! Grades a reply that is a set of items: the labels of a `multi_label` task, or the fields of a `json` task.
//!
//! A row's score is the F1 score of its items. Weighted by the number of items in the reply and the target together,
//! the mean of those scores is the micro-averaged F1 score.

use std::collections::BTreeSet;

use serde_json::Value;

use super::grade::Grade;
use crate::config::TaskKind;
use crate::data::python_json;
use crate::generate::{JsonSchema, normalize_scalar};
use crate::task::formats::label_lists::parse_label_list;
use crate::task::formats::labels::label_key;

/// The remark on a reply that is no JSON, or that breaks the schema.
pub const INVALID_REMARK: &str = "the reply is not valid under the schema";

/// A label, or a field with its value.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Item {
    /// The label, or the path of the field, such as `address.city`.
    pub name: String,
    /// The field's value as JSON. It is empty for a label.
    pub value: String,
}

/// Returns the items of a target or a reply, or `None` if it does not have the form that the task asks for.
///
/// A field that is null is no item. A list is one value, unless it is the whole reply: then each element is an item.
pub fn items_in(text: &str, kind: TaskKind) -> Option<BTreeSet<Item>> {
    let label = |label: &str| Item { name: label_key(label), value: String::new() };
    if kind == TaskKind::Choice {
        return Some(BTreeSet::from([label(text)]));
    }
    let value: Value = serde_json::from_str(text).ok()?;
    let mut items = BTreeSet::new();
    match &value {
        Value::Array(_) if kind == TaskKind::MultiLabel => {
            items.extend(parse_label_list(&value, None)?.iter().map(|text| label(text)));
        }
        _ if kind == TaskKind::MultiLabel => return None,
        Value::Array(elements) => {
            items.extend(elements.iter().map(|element| Item { name: "[]".into(), value: comparable_json(element) }));
        }
        _ => add_fields(&mut items, "", &value),
    }
    Some(items)
}

fn add_fields(items: &mut BTreeSet<Item>, path: &str, value: &Value) {
    match value {
        Value::Null => {}
        Value::Object(fields) => {
            for (key, field) in fields {
                add_fields(items, &if path.is_empty() { key.clone() } else { format!("{path}.{key}") }, field);
            }
        }
        _ => {
            items.insert(Item { name: path.to_owned(), value: comparable_json(value) });
        }
    }
}

/// Returns JSON that is the same for equal values, whatever the order of their keys and whichever nulls they spell out.
fn comparable_json(value: &Value) -> String {
    fn normalize(value: &Value) -> Value {
        match value {
            Value::Array(elements) => elements.iter().map(normalize).collect(),
            Value::Object(fields) => {
                let with_value = fields.iter().filter(|(_, field)| !field.is_null());
                with_value.map(|(key, field)| (key.clone(), normalize(field))).collect()
            }
            scalar => normalize_scalar(scalar),
        }
    }
    let mut value = normalize(value);
    value.sort_all_objects();
    python_json::dumps(&value)
}

/// Grades a `reply`. One that is not valid under the `schema` of a `json` task has no items.
pub fn grade(reply: &str, target: &str, kind: TaskKind, schema: Option<&JsonSchema>) -> Grade {
    let is_valid = schema.is_none_or(|schema| {
        serde_json::from_str(reply).is_ok_and(|value| schema.first_violation(&schema.format(&value)).is_none())
    });
    let expected = items_in(target, kind).unwrap_or_default();
    let Some(found) = items_in(reply, kind).filter(|_| is_valid) else {
        let remark = Some(INVALID_REMARK.to_owned());
        return Grade { items: Some(expected.len().max(1)), ..Grade::new(None, Some(0.0), remark) };
    };
    let num_items = found.len() + expected.len();
    let num_right = found.intersection(&expected).count();
    let f1 = if num_items == 0 { 1.0 } else { 2.0 * num_right as f64 / num_items as f64 };
    Grade { items: Some(num_items), ..Grade::new(None, Some(f1), None) }
}
