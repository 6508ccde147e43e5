//! `predict`, and `Predictor` in the library.

use temper::{Prediction, Predictor, PredictorOptions};

use super::classification::with_topics;
use super::*;

fn with_run() -> TestDir {
    let dir = with_topics();
    dir.ok("train head.toml --out run");
    dir
}

#[test]
fn it_gives_the_answers_and_probabilities_of_the_run_with_a_head_or_generated_labels() {
    let dir = with_run();
    dir.ok("train task.toml --out generated --set method.kind=supervised --set train.metric=loss");
    for run in ["run", "generated"] {
        let predictions = dir.ok(&format!("predict {run} test.jsonl --json")).rows();
        let outputs = dir.read_rows(&format!("{run}/outputs/test-tuned.jsonl"));
        assert_eq!(column(&predictions, "label"), column(&outputs, "text"));
        for (prediction, output) in predictions.iter().zip(outputs) {
            assert!((number(&prediction["probability"]) - number(&output["probability"])).abs() < 1e-6);
            let total: f64 = prediction["probabilities"].as_object().unwrap().values().map(number).sum();
            assert!((total - 1.0).abs() < 1e-6);
        }
    }

    let predictor = Predictor::load(dir.path("run"), &PredictorOptions::default(), &()).unwrap();
    let predictions = predictor.predict(&["swan and crow"], &()).unwrap();
    assert!(matches!(&predictions[0], Prediction::Choice { label, .. } if label == "bird"));
    assert!(predictor.predict(&["iron", " "], &()).unwrap_err().to_string().contains("input 2"));
}

#[test]
fn every_output_format_keeps_the_columns_and_can_be_read_again() {
    let dir = with_run();
    dir.write("new.csv", "id,text,label\n007,\"apple,\nlemon\",old\n008,zinc gold,\n");
    for extension in ["csv", "tsv", "jsonl", "json", "xlsx", "parquet"] {
        dir.ok(&format!("predict run new.csv --out out.{extension}"));
        dir.ok(&format!("predict run out.{extension} --out again-{extension}.jsonl"));
        let rows = dir.read_rows(&format!("again-{extension}.jsonl"));
        assert_eq!(column(&rows, "id"), ["007", "008"], "{extension}");
        assert_eq!([&rows[0]["text"], &rows[0]["label"]], ["apple,\nlemon", "old"], "{extension}");
        assert_eq!(column(&rows, "predicted_label"), ["fruit", "metal"], "{extension}");
    }
    let before = dir.read("new.csv");
    dir.run("predict run new.csv --out new.csv").assert_refused(&["already exists"]);
    assert_eq!(dir.read("new.csv"), before);
    dir.run("predict run new.csv --out out.docx").assert_refused(&["out.docx", ".csv"]);
}

#[test]
fn a_formula_stays_text_in_a_spreadsheet() {
    let dir = with_run();
    dir.write_rows("new.jsonl", [json!({ "text": "=1+1", "amount": -5, "@note": "+cmd" })]);
    dir.ok("predict run new.jsonl --out out.csv");
    let written = dir.text("out.csv");
    assert!(written.starts_with("text,amount,'@note,") && written.contains("\n'=1+1,-5,'+cmd,"), "{written}");
    // A cell that held a formula would be read as its result.
    dir.ok("predict run new.jsonl --out out.xlsx");
    dir.ok("predict run out.xlsx --out again.jsonl");
    assert_eq!(dir.read_rows("again.jsonl")[0]["text"], "=1+1");
}

#[test]
fn a_bad_row_is_refused_before_any_work_or_kept_without_an_answer() {
    let dir = with_run();
    dir.write("new.csv", "id,text\n1,apple mango\n2,\n3,owl dove\n");
    dir.run("predict run new.csv --out out.jsonl").assert_refused(&["new.csv, line 3", "--skip-bad-rows"]);
    assert!(!dir.path("out.jsonl").exists());
    dir.ok("predict run new.csv --out out.jsonl --skip-bad-rows").assert_warns("1 bad row");
    assert_eq!(column(&dir.read_rows("out.jsonl"), "label"), [json!("fruit"), Value::Null, json!("bird")]);

    dir.write("other.csv", "id,body\n1,apple mango\n");
    dir.run("predict run other.csv").assert_refused(&["text", "--column"]);
    assert_eq!(dir.ok("predict run other.csv --column body --json").json()["label"], "fruit");
}

#[test]
fn rows_keep_their_order_and_their_answers_across_chunks() {
    let dir = with_run();
    let texts = ["apple mango", "zinc iron", "swan hawk"];
    dir.write_rows("long.jsonl", (0..9000).map(|index| json!({ "text": texts[index % 3] })));
    let predictions = dir.ok("predict run long.jsonl --json").rows();
    assert_eq!(column(&predictions[..3], "label"), ["fruit", "metal", "bird"]);
    assert_eq!(predictions.len(), 9000);
    assert!(predictions.chunks(3).all(|chunk| chunk == &predictions[..3]));
}
