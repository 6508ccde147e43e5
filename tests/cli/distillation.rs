//! On-policy distillation.

use super::*;

const CONFIG: &str = "model.source = 'model'
task = { train = 'prompts.jsonl', max_new_tokens = 4 }
method = { kind = 'distill', teacher = 'teacher' }
train = { steps = 12, batch_size = 8, eval_every = 6 }";

/// Returns a directory with `distill.toml`, whose rows are prompts alone and whose teacher is of another family.
pub fn with_prompts() -> TestDir {
    let dir = TestDir::new();
    dir.copy_model("gemma2", "teacher");
    dir.write("distill.toml", CONFIG);
    dir.write_rows("prompts.jsonl", (0..100).map(|index| json!({ "text": format!("row {index}") })));
    dir
}

#[test]
fn prompts_alone_bring_a_model_closer_to_its_teacher() {
    let dir = with_prompts();
    dir.ok("train distill.toml --set adapter.kind=full --set train.learning_rate=0.003 --out run");
    let summary = dir.json("run/summary.json");
    assert_eq!(summary["metric"], "teacher_kl");
    assert!(number(&summary["difference"]["high"]) < 0.0, "{summary}");
    assert_eq!(dir.ok("eval run/config.toml --adapter run --json").json()["score"], summary["tuned"]["score"]);
    dir.run("eval distill.toml --predictions run/outputs/validation-tuned.jsonl")
        .assert_refused(&["not judged by replies"]);
}

#[test]
fn a_model_is_at_no_distance_from_itself() {
    let dir = with_prompts();
    dir.ok("train distill.toml --set method.teacher=model --set adapter.kind=lora --set model.precision=f32 --set train.steps=1 --out run");
    assert!(dir.logged("run", "loss")[0].abs() < 1e-6);
    assert!(number(&dir.json("run/summary.json")["base"]["score"]).abs() < 1e-6);
}

#[test]
fn a_tuned_run_teaches_its_labels_from_unlabelled_rows() {
    let dir = with_prompts();
    dir.ok("train task.toml --set method.kind=supervised --set train.learning_rate=0.3 --out tuned");
    dir.ok(
        "train task.toml --set task.kind=choice --set task.train=prompts.jsonl --set method.kind=distill --set method.teacher=tuned \
         --set adapter.kind=lora --set train.learning_rate=0.02 --out run",
    );
    let summary = dir.json("run/summary.json");
    assert_eq!(summary["metric"], "accuracy");
    assert!(dir.text("run/config.toml").contains("kl_direction = \"base_policy\""));
    assert!(number(&summary["difference"]["low"]) > 0.0, "{summary}");
    assert_eq!(summary["tuned"], dir.json("tuned/summary.json")["tuned"]);
    assert!(summary["calibration_error"].is_number() && summary["baseline"].is_null(), "{summary}");
    assert!(!dir.json("run/adapter/adapter.json")["calibration"].is_null());
}

#[test]
fn init_suggests_a_teacher_for_prompts_and_writes_a_config_for_one() {
    let dir = with_prompts();
    dir.write_rows("asked.jsonl", (0..30).map(|index| json!({ "prompt": format!("What comes after {index}?") })));
    assert!(dir.ok("init asked.jsonl --model model --out plain.toml").stderr.contains("--teacher"));

    let output = dir.ok("init asked.jsonl --model model --teacher teacher");
    assert!(output.stdout.contains("30 rows of prompts for a teacher"), "{}", output.stdout);
    dir.ok("train asked.toml --set train.steps=1 --set task.max_new_tokens=3 --out run");
    assert_eq!(dir.json("run/summary.json")["metric"], "teacher_kl");

    dir.copy_model("qwen2", "wider");
    dir.run("init asked.jsonl --model model --teacher wider --out refused.toml")
        .assert_refused(&["--teacher", "320 tokens"]);
    let pair = |index| json!({ "prompt": format!("Say {index}"), "chosen": "Gladly.", "rejected": "No." });
    dir.write_rows("pairs.jsonl", (0..30).map(pair));
    dir.run("init pairs.jsonl --model model --teacher teacher --out refused.toml").assert_refused(&["--kind chat"]);
    assert!(!dir.path("refused.toml").exists());
    dir.ok("init pairs.jsonl --model model --teacher teacher --kind chat");
}

#[test]
fn init_takes_the_prompt_and_the_labels_from_a_tuned_teacher() {
    let dir = with_prompts();
    let prompt = "--set \"task.system=Say {labels}.\" --set \"task.prompt=About {input}\" --set task.prefill=So";
    dir.ok(&format!("train task.toml --set method.kind=supervised --set train.steps=2 {prompt} --out tuned"));
    let output = dir.ok("init prompts.jsonl --model model --teacher tuned");
    assert!(output.stdout.contains("100 rows of a choice among 3 labels"), "{}", output.stdout);
    dir.ok("train prompts.toml --set train.steps=1 --out run");
    let format_of = |run: &str| dir.json(&format!("{run}/adapter/adapter.json"))["usage"].take();
    for key in ["system", "prompt", "prefill", "labels"] {
        assert!(!format_of("tuned")[key].is_null());
        assert_eq!(format_of("run")[key], format_of("tuned")[key]);
    }
}

#[test]
fn distillation_resumes_to_the_same_bytes_and_only_with_its_teacher() {
    let dir = with_prompts();
    dir.assert_resumes_exactly("train distill.toml --set method.samples=2", &[]);
    dir.run("train parts/config.toml --resume --set train.steps=7 --set method.teacher=model")
        .assert_refused(&["method.teacher"]);
}

#[test]
fn another_vocabulary_is_refused() {
    let dir = with_prompts();
    dir.copy_model("qwen2", "wider");
    dir.run("train distill.toml --set method.teacher=wider").assert_refused(&["method.teacher", "320 tokens"]);
    dir.edit_json("teacher/tokenizer.json", |tokenizer| {
        let vocab = &mut tokenizer["model"]["vocab"];
        let id_of_a = vocab["a"].take();
        vocab["a"] = std::mem::replace(&mut vocab["b"], id_of_a);
    });
    dir.run("train distill.toml").assert_refused(&["method.teacher", "another vocabulary"]);
    dir.run("train task.toml --set method.kind=distill").assert_refused(&["method.teacher", "needs a teacher"]);
    assert!(!dir.path("runs").exists());
}
