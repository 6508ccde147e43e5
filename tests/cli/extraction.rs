//! Replies under a JSON schema: `json` tasks, and `multi_label` tasks whose lists are generated.

use super::classification::with_label_lists;
use super::serve::{Server, chat};
use super::*;

const JSON_CONFIG: &str = r#"
model.source = "model"
task = { kind = "json", target = "order", train = "train.jsonl", validation = "validation.jsonl", test = "test.jsonl" }
adapter = { kind = "lora", rank = 8 }
train = { steps = 30, batch_size = 8, eval_every = 15, learning_rate = 0.02 }
"#;

/// Creates a directory with `json.toml`, whose targets are the same but for one field in a few rows.
fn with_orders() -> TestDir {
    let dir = TestDir::new();
    let row = |index: usize| {
        let note = if index.is_multiple_of(10) { json!("é \"x\"") } else { Value::Null };
        json!({ "text": format!("row {index}"), "order": { "size": "big", "count": 2, "note": note } })
    };
    for (name, range) in [("train.jsonl", 0..40), ("validation.jsonl", 101..105), ("test.jsonl", 200..210)] {
        dir.write_rows(name, range.map(row));
    }
    dir.write("json.toml", JSON_CONFIG);
    dir
}

fn write_schema(dir: &TestDir, size: Value) {
    let properties = json!({ "size": size, "count": { "enum": [1, 2] }, "note": { "enum": ["é \"x\"", null] } });
    let required = ["size", "count", "note"];
    let schema =
        json!({ "type": "object", "properties": properties, "required": required, "additionalProperties": false });
    dir.write("schema.json", schema.to_string());
}

#[test]
fn supervision_learns_the_fields_and_every_use_gives_the_same_value() {
    let dir = with_orders();
    let summary = dir.ok("train json.toml --out run --json").json();
    assert_eq!(summary["metric"], "field_f1");
    // All 20 sizes and counts are right, and the one note is missed.
    assert!((number(&summary["tuned"]["score"]) - 40.0 / 41.0).abs() < 1e-9, "{summary}");
    assert_eq!([&summary["base_metrics"]["valid"], &summary["tuned_metrics"]["valid"]], [1.0, 1.0]);
    assert!(dir.text("run/report.html").contains("Fields</h2>"));

    let value = json!({ "size": "big", "count": 2, "note": null });
    assert_eq!(dir.ok("predict run test.jsonl --json").rows(), vec![json!({ "value": value }); 10]);
    let text = r#"{"size": "big", "count": 2, "note": null}"#;
    assert_eq!(dir.ok("generate --adapter run 'row 201' --json").json()["text"], text);
    let mut request = chat("orders", "row 201", 0);
    request["max_tokens"] = Value::Null;
    let response = Server::start(&dir, "--adapter orders=run").json("/v1/chat/completions", &request);
    assert_eq!(response["choices"][0]["message"]["content"], text);
}

#[test]
fn a_model_that_knows_nothing_writes_valid_values_even_when_it_is_cut_off() {
    let dir = with_orders();
    dir.ok("eval json.toml --set task.max_new_tokens=12 --outputs replies.jsonl");
    for row in dir.read_rows("replies.jsonl") {
        let value: Value = serde_json::from_str(row["text"].as_str().unwrap()).unwrap();
        assert!(value["size"].is_string() && value["count"].is_number(), "{value}");
        assert_eq!(value.as_object().unwrap().len(), 3);
    }
}

#[test]
fn reinforce_learns_a_value_and_a_list_from_their_rewards() {
    let flags = "--set method.kind=reinforce --set train.steps=20 --set train.eval_every=10 --out run --json";
    let dir = with_orders();
    write_schema(&dir, json!({ "enum": ["small", "medium", "big", "tiny"] }));
    let summary = dir.ok(&format!("train json.toml --set task.schema=schema.json {flags}")).json();
    assert!(number(&summary["tuned"]["score"]) > 0.95 && number(&summary["base"]["score"]) < 0.8, "{summary}");

    let dir = with_label_lists();
    for name in ["train.jsonl", "validation.jsonl", "test.jsonl"] {
        let with_tags = |(index, mut row): (usize, Value)| {
            row["tags"] = if index == 0 { json!(["a", "b", "d"]) } else { json!(["c"]) };
            row
        };
        dir.write_rows(name, dir.read_rows(name).into_iter().enumerate().map(with_tags));
    }
    dir.write("lists.toml", JSON_CONFIG.replace(r#""json", target = "order""#, r#""multi_label", target = "tags""#));
    let summary = dir.ok(&format!("train lists.toml {flags}")).json();
    assert!(number(&summary["tuned"]["score"]) > 0.9 && number(&summary["base"]["score"]) < 0.7, "{summary}");
    let prediction = &dir.ok("predict run test.jsonl --json").rows()[1];
    assert_eq!(prediction["labels"], json!(["c"]));
    assert!(number(&prediction["probabilities"]["c"]) > number(&prediction["probabilities"]["a"]));
}

#[test]
fn fields_are_scored_where_they_are_not_null() {
    let dir = with_orders();
    let row = |index: usize, note: Value| json!({ "text": format!("{index}"), "order": { "size": "big", "count": 2, "note": note } });
    dir.write_rows("test.jsonl", [row(0, json!("a")), row(1, Value::Null), row(2, Value::Null)]);
    let replies =
        [r#"{"count": 2.0, "size": "big", "note": "a"}"#, r#"{"size": "Big", "count": 1, "note": "b"}"#, "no JSON"];
    dir.write_rows("replies.jsonl", replies.map(|text| json!({ "text": text })));
    let result = dir.ok("eval json.toml --predictions replies.jsonl --json").json();
    // Three of six predicted fields are right, and the targets have seven.
    assert!((number(&result["score"]) - 2.0 * 3.0 / (6.0 + 7.0)).abs() < 1e-9, "{result}");
}

#[test]
fn a_bad_schema_and_a_target_outside_it_are_refused_with_their_place() {
    let dir = with_orders();
    let train = "train json.toml --set task.schema=schema.json";
    write_schema(&dir, json!({ "enum": ["small"] }));
    dir.run(train).assert_refused(&["train.jsonl, line 1", "schema"]);
    write_schema(&dir, json!({ "type": "strnig" }));
    dir.run(train).assert_refused(&["schema.json", "strnig"]);
    dir.write("schema.json", "{");
    dir.run(train).assert_refused(&["schema.json"]);
}
