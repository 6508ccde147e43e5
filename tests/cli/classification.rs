//! Classification heads, the baseline, the report on labels, and runs that go on with new labels.

use super::serve::{Server, chat};
use super::*;

/// Each topic with its words. A row has two words of its topic, so n-grams suffice and the tiny model need know nothing.
const TOPICS: [(&str, [&str; 5]); 4] = [
    ("fruit", ["apple", "mango", "lemon", "peach", "grape"]),
    ("metal", ["iron", "zinc", "gold", "lead", "tin"]),
    ("bird", ["crow", "swan", "hawk", "dove", "owl"]),
    ("river", ["nile", "rhine", "volga", "seine", "indus"]),
];

const HEAD_CONFIG: &str = r#"
model.source = "model"
task = { train = "train.jsonl", validation = "validation.jsonl", test = "test.jsonl" }
adapter.head = true
method.kind = "supervised"
train.steps = 1
"#;

fn text_of(topic: usize, index: usize) -> String {
    let words = TOPICS[topic].1;
    format!("{} {} {index}", words[index % 5], words[index / 5 % 5])
}

fn topic_row(topic: usize, index: usize) -> Value {
    json!({ "text": text_of(topic, index), "label": TOPICS[topic].0 })
}

/// Creates a directory with `head.toml`, a task of the first three topics.
pub fn with_topics() -> TestDir {
    let dir = TestDir::new();
    for (name, range) in [("train.jsonl", 0..90), ("validation.jsonl", 100..121), ("test.jsonl", 200..230)] {
        dir.write_rows(name, range.map(|index| topic_row(index % 3, index)));
    }
    dir.write("head.toml", HEAD_CONFIG);
    dir
}

/// Creates what [`with_topics`] does, but each row has any of the three topics.
pub fn with_label_lists() -> TestDir {
    let dir = with_topics();
    let row = |index: usize| {
        let topics = (0..3).filter(|topic| index >> topic & 1 == 1);
        let texts: Vec<String> = topics.clone().map(|topic| TOPICS[topic].1[index / 8 % 2].to_owned()).collect();
        let labels: Vec<&str> = topics.map(|topic| TOPICS[topic].0).collect();
        json!({ "text": format!("{} {index}", texts.join(" ")), "tags": labels })
    };
    for (name, range) in [("train.jsonl", 0..160), ("validation.jsonl", 200..216), ("test.jsonl", 300..324)] {
        dir.write_rows(name, range.map(row));
    }
    dir.write("head.toml", HEAD_CONFIG.replace("task = {", r#"task = { kind = "multi_label", target = "tags","#));
    dir
}

#[test]
fn init_writes_a_head_that_learns_and_is_judged_against_the_baseline() {
    let dir = with_topics();
    dir.ok("init train.jsonl --model model --out made.toml");
    assert!(dir.text("made.toml").contains("head = true"));
    let summary = dir.ok("train made.toml --out run --json").json();
    assert_eq!(summary["tuned"], json!({ "score": 1.0, "n": 30 }));
    assert_eq!(summary["baseline"], json!({ "name": "tfidf_linear_svm", "metric": "accuracy", "score": 1.0, "n": 30 }));
    assert_eq!(summary["over_baseline"]["mean"], 0.0);
    let report = dir.text("run/report.html");
    for heading in ["Labels", "Confusion", "Confidence", "Possibly mislabelled"] {
        assert!(report.contains(&format!("{heading}</h2>")), "{heading}");
    }
    assert_eq!(dir.ok("eval made.toml --adapter run --json").json()["score"], 1.0);
}

#[test]
fn a_run_that_loses_to_the_baseline_says_so_first() {
    let dir = with_topics();
    let output = dir.ok("train task.toml --out run --set train.steps=2 --set train.learning_rate=0.001");
    assert!(output.stdout.trim_start().starts_with("The baseline wins"), "{}", output.stdout);
    let summary = dir.json("run/summary.json");
    let gap = number(&summary["tuned"]["score"]) - number(&summary["baseline"]["score"]);
    assert!((number(&summary["over_baseline"]["mean"]) - gap).abs() < 1e-9);
    assert!(number(&summary["over_baseline"]["high"]) < 0.0);
}

#[test]
fn a_head_gives_the_same_label_in_the_run_in_generate_and_in_the_server() {
    let dir = with_topics();
    dir.ok("train head.toml --out run");
    let server = Server::start(&dir, "--adapter topics=run");
    for row in &dir.read_rows("run/outputs/test-tuned.jsonl")[..3] {
        let input = row["input"].as_str().unwrap();
        assert_eq!(dir.ok(&format!("generate --adapter run '{input}' --json")).json()["text"], row["text"]);
        let response = server.json("/v1/chat/completions", &chat("topics", input, 0));
        assert_eq!(response["choices"][0]["message"]["content"], row["text"]);
    }
}

#[test]
fn steps_after_the_probe_lower_the_loss_and_resume_on_the_same_course() {
    let dir = with_topics();
    let flags = "--set train.eval_every=3 --set train.batch_size=81 --set train.learning_rate=0.003";
    dir.ok(&format!("train head.toml --out whole --set train.steps=9 {flags} --threads 1"));
    let losses_of = |run| numbers(&json!(column(&dir.step_metrics(run)[1..], "loss")));
    let losses = losses_of("whole");
    assert!(losses[losses.len() - 1] < 0.8 * losses[0], "{losses:?}");

    dir.ok(&format!("train head.toml --out parts --set train.steps=3 {flags}"));
    dir.ok(&format!("train head.toml --out parts --set train.steps=9 {flags} --resume"));
    assert_eq!(losses_of("parts"), losses);
}

#[test]
fn flipped_labels_are_among_the_suspects_and_stay_text_in_the_report() {
    let dir = with_topics();
    let mut rows = dir.read_rows("train.jsonl");
    rows[4] = json!({ "text": "<script>iron zinc", "label": "fruit" });
    rows[20]["label"] = json!("metal");
    dir.write_rows("train.jsonl", rows.clone());
    dir.ok("train head.toml --out run");
    let suspects = column(&dir.read_rows("run/outputs/suspects.jsonl"), "input");
    assert!(suspects.contains(&rows[4]["text"]) && suspects.contains(&rows[20]["text"]), "{suspects:?}");
    let report = dir.text("run/report.html");
    assert!(report.contains("&#60;script&#62;iron") && !report.contains("<script>iron"));
}

#[test]
fn a_continued_run_learns_a_new_label_keeps_the_old_and_works_alone_in_another_folder() {
    let dir = with_topics();
    dir.ok("train head.toml --out first");
    dir.write_rows("train.jsonl", (0..30).map(|index| topic_row(3, index)));
    dir.write_rows("validation.jsonl", (100..108).map(|index| topic_row(index % 4, index)));
    dir.write_rows("test.jsonl", (300..340).map(|index| topic_row(index % 4, index)));
    let summary = dir.ok("train head.toml --out second --set adapter.start=first --json").json();
    assert_eq!([&summary["base"]["score"], &summary["tuned"]["score"]], [0.75, 1.0]);
    let predictions = dir.ok("predict second test.jsonl --json").rows();

    let other = TestDir::empty();
    other.copy(&dir.path("second"), "copy");
    other.copy_model("llama", "model");
    other.write("new.jsonl", dir.read("test.jsonl"));
    drop(dir);
    assert_eq!(other.ok("predict copy new.jsonl --model model --json").rows(), predictions);
}

#[test]
fn a_label_with_one_row_stays_in_the_training_rows() {
    let dir = with_topics();
    let rare = (0..8).map(|index| json!({ "text": format!("rare{index} thing"), "label": format!("rare{index}") }));
    dir.write_rows("train.jsonl", dir.read_rows("train.jsonl").into_iter().chain(rare));
    dir.write("head.toml", HEAD_CONFIG.replace(r#", validation = "validation.jsonl", test = "test.jsonl""#, ""));
    dir.ok("train head.toml --out run");
    let targets = column(&dir.read_rows("run/outputs/validation-tuned.jsonl"), "target");
    assert!(!targets.is_empty() && targets.iter().all(|target| !target.as_str().unwrap().starts_with("rare")));
}

#[test]
fn a_head_learns_lists_of_labels_and_the_empty_list() {
    let dir = with_label_lists();
    dir.ok("init train.jsonl --model model --out made.toml");
    let summary = dir.ok("train made.toml --out run --json").json();
    assert_eq!(summary["metric"], "micro_f1");
    assert_eq!([&summary["tuned"]["score"], &summary["baseline"]["score"]], [1.0, 1.0]);
    for (prediction, row) in dir.ok("predict run test.jsonl --json").rows().iter().zip(dir.read_rows("test.jsonl")) {
        for (topic, _) in &TOPICS[..3] {
            let has_topic = row["tags"].as_array().unwrap().contains(&json!(topic));
            assert_eq!(prediction["labels"].as_array().unwrap().contains(&json!(topic)), has_topic);
            assert_eq!(number(&prediction["probabilities"][topic]) > 0.5, has_topic);
        }
    }
}

#[test]
fn what_a_head_cannot_do_is_refused_with_the_way_round() {
    let dir = with_topics();
    dir.ok("inspect head.toml --set method.kind=reinforce").assert_warns("adapter.head");
    dir.run("train head.toml --out other --set task.kind=exact").assert_refused(&["adapter.head"]);
    dir.ok("train head.toml --out run");
    dir.run("export --adapter run --format peft --out peft").assert_refused(&["head", "merged"]);
    dir.ok("export --adapter run --format merged --out merged");
    assert!(
        dir.path("merged/modeling_temper.py").exists() && dir.path("merged/classification_head.safetensors").exists()
    );
    dir.run("generate --model merged hello").assert_refused(&["head"]);
}

#[test]
fn a_run_joins_a_dispatcher_without_its_data_files_or_a_description() {
    let dir = with_topics();
    dir.ok("train head.toml --out experts/topics");
    let train_classifier = "classifier experts --set train.steps=2";
    dir.ok(train_classifier);

    let other = TestDir::new();
    other.ok("train task.toml --out run");
    dir.copy(&other.path("run"), "experts/rows");
    drop(other);
    fs::remove_file(dir.path("train.jsonl")).unwrap();
    dir.ok(train_classifier);
    let labels = &dir.json("experts/classifier/adapter/adapter.json")["usage"]["labels"];
    assert_eq!(*labels, json!(["rows", "topics", "other"]));
    assert!(dir.path("experts/.classifier-previous/summary.json").exists());
}
