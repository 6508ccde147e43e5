//! An adapter answers in `generate`, `serve`, the library and its exports as it did in its run.

use temper::{Adapter, GenerateOptions, Model, Precision, Prompt};

use super::serve::Server;
use super::*;

/// Every part of the prompt is set, and has characters that a template must escape.
const CONFIG: &str = r#"
model.source = "model"
adapter.kind = "lora"
method.kind = "supervised"
train = { steps = 60, batch_size = 8, learning_rate = 0.02, eval_every = 0 }

[task]
train = "train.jsonl"
test = "test.jsonl"
input = "note"
system = "Say {labels}.\n{{ \"it's\" \\ %} é"
prompt = "<{input}> or <{input}>?"
prefill = "So: "
"#;

/// Returns the note and the label of each of `rows`.
fn inputs(rows: std::ops::Range<usize>) -> impl Iterator<Item = (String, &'static str)> {
    rows.map(|row| if row % 2 == 0 { (format!(" {row} steel "), "metal") } else { (format!("{row} oil"), "fluid") })
}

/// Returns a directory with a finished run in `run`, and that run's replies to the test rows.
fn trained(flags: &str) -> (TestDir, Vec<Value>) {
    let dir = TestDir::new();
    dir.write("task.toml", CONFIG);
    for (file, rows) in [("train.jsonl", 0..60), ("test.jsonl", 60..72)] {
        dir.write_rows(file, inputs(rows).map(|(note, label)| json!({ "note": note, "label": label })));
    }
    dir.ok(&format!("train task.toml {flags} --out run"));
    let replies = texts(&dir.read_rows("run/outputs/test-tuned.jsonl"));
    assert!(replies.contains(&json!("metal")), "{replies:?}");
    assert!(replies.contains(&json!("fluid")), "{replies:?}");
    (dir, replies)
}

fn texts(rows: &[Value]) -> Vec<Value> {
    column(rows, "text")
}

#[test]
fn every_way_of_use_gives_the_runs_replies() {
    let (dir, expected) = trained("");
    let generate = |flags: &str| texts(&dir.ok(&format!("generate --model model --adapter run --json {flags}")).rows());
    assert_eq!(generate("--input test.jsonl"), expected);
    let turns = |(note, _)| json!({ "messages": [{ "role": "user", "content": note }] });
    dir.write_rows("turns.jsonl", inputs(60..72).map(turns));
    assert_eq!(generate("--input turns.jsonl"), expected);
    assert_ne!(generate("--input turns.jsonl --as-trained=false --max-new-tokens 8"), expected);

    let server = Server::start(&dir, "--adapter own=run");
    let prompt_tokens = dir.ok("inspect task.toml --set task.train=test.jsonl --set task.test= --set task.validation=train.jsonl --set method.kind=reinforce --json");
    let prompt_tokens = prompt_tokens.json()["examples"][0]["prompt_ids"].as_array().unwrap().len();
    for (index, (note, _)) in inputs(60..72).enumerate() {
        let chat = server.json(
            "/v1/chat/completions",
            &json!({ "model": "own", "messages": [{ "role": "user", "content": note }] }),
        );
        let text = server.json("/v1/completions", &json!({ "model": "own", "prompt": note }));
        assert_eq!([&chat["choices"][0]["message"]["content"], &text["choices"][0]["text"]], [&expected[index]; 2]);
        if index == 0 {
            assert_eq!(chat["usage"]["prompt_tokens"], prompt_tokens);
            assert_eq!(text["usage"], chat["usage"]);
        }
    }

    let model = Model::load(dir.path("model").to_str().unwrap(), Precision::Auto, &()).unwrap();
    let adapter = Adapter::load(dir.path("run")).unwrap();
    let library = |prompt: &dyn Fn(String) -> Prompt, options: &GenerateOptions| {
        let prompts: Vec<Prompt> = inputs(60..72).map(|(note, _)| prompt(note)).collect();
        let replies = model.generate(&prompts, Some(&adapter), options, &()).unwrap();
        replies.into_iter().map(|reply| json!(reply.text)).collect::<Vec<_>>()
    };
    let mut options = GenerateOptions::default();
    assert_eq!(library(&Prompt::user, &options), expected);
    assert_eq!(library(&|note| Prompt::as_trained(&adapter, note), &GenerateOptions::as_trained(&adapter)), expected);
    options.as_trained = false;
    options.max_new_tokens = 8;
    assert_eq!(library(&Prompt::user, &options), generate("--input turns.jsonl --as-trained=false --max-new-tokens 8"));
}

#[test]
fn an_export_needs_only_the_users_text_and_no_constraint() {
    let (dir, expected) = trained("");
    assert_eq!(dir.json("run/summary.json")["unconstrained_agreement"], 1.0);
    dir.ok("export --model model --adapter run --format merged --out merged");
    dir.ok("export --model model --adapter run --format peft --out peft");
    dir.write_rows("in.jsonl", inputs(60..72).map(|(note, _)| json!({ "prompt": note })));
    let generate = |flags: &str| dir.ok(&format!("generate --input in.jsonl --json --model {flags}")).rows();
    let in_run = generate("model --adapter run");
    assert_eq!(texts(&in_run), expected);
    for flags in ["merged", "model --adapter peft"] {
        assert_eq!(generate(flags), in_run, "{flags}");
    }
    let score = dir.ok("eval task.toml --set model.source=merged --json").json()["score"].clone();
    assert_eq!(score, dir.json("run/summary.json")["tuned"]["score"]);

    // Without Temper's own record, only the template and the weights are left, as for any other program.
    for folder in ["merged", "peft"] {
        fs::remove_file(dir.path(&format!("{folder}/temper.json"))).unwrap();
        assert_eq!(dir.json(&format!("{folder}/generation_config.json"))["do_sample"], false);
    }
    for flags in ["merged", "model --adapter peft"] {
        for (found, expected) in generate(flags).iter().zip(&in_run) {
            assert_eq!(found["token_ids"], expected["token_ids"], "{flags}");
            assert_eq!(found["finish_reason"], "stop", "{flags}");
        }
    }
}

#[test]
fn reinforce_teaches_the_model_to_give_a_label_and_stop() {
    let agreement = |flags: &str| {
        let dir = TestDir::new();
        dir.ok(&format!("train task.toml --set adapter.kind=lora --set train.learning_rate=0.02 --set train.steps=60 --set train.eval_every=0 {flags} --out run"));
        let free = dir.ok("generate --model model --adapter run --as-trained=false --max-new-tokens 8 'row 7'").stdout;
        (number(&dir.json("run/summary.json")["unconstrained_agreement"]), free)
    };
    assert_eq!(agreement(""), (1.0, "no\n".to_owned()));
    let (share, free) = agreement("--set method.format_weight=0");
    assert_eq!(share, 0.0, "{share} {free}");
    assert!(free != "no\n", "{share} {free}");
}

#[test]
fn an_adapter_is_never_applied_twice() {
    let dir = TestDir::with_chats();
    let from_peft = quoted_repo_path("tests/reference/peft-varied");
    dir.ok("train chat.toml --set train.learning_rate=0.2 --out run");
    dir.ok("export --model model --adapter run --format peft --out peft");
    dir.ok("export --model model --adapter run --format merged --out merged");
    dir.run("generate --model merged --adapter peft Hi").assert_refused(&["another model"]);
    dir.run("generate --model merged --adapter run Hi").assert_refused(&["already merged"]);
    // A folder of PEFT has no fingerprint, and is remembered through further exports.
    dir.ok(&format!("export --model model --adapter {from_peft} --format merged --out other"));
    dir.ok("export --model other --format merged --precision bf16 --out smaller");
    dir.run(&format!("generate --model smaller --adapter {from_peft} Hi")).assert_refused(&["already merged"]);
}

#[test]
fn a_limit_or_a_stop_string_cuts_a_label() {
    let (dir, _) = trained("");
    let reply = |flags: &str| dir.ok(&format!("generate --model model --adapter run --json {flags} '64 steel'")).json();
    let whole = reply("");
    let cut = reply("--max-new-tokens 2");
    assert_eq!(whole["text"], "metal", "{cut}");
    assert_eq!(cut["finish_reason"], "length", "{cut}");
    assert!(cut["text"] != "metal", "{cut}");
    assert_eq!(numbers(&cut["token_ids"]), numbers(&whole["token_ids"])[..2]);
    assert_eq!(reply("--stop ta")["text"], "me");
    dir.run("generate --model model --adapter run --min-new-tokens 9 Hi").assert_refused(&["min-new-tokens", "labels"]);
}

#[test]
fn eval_judges_an_adapter_as_it_is_deployed_and_needs_no_training_file() {
    let (dir, _) = trained("");
    let tuned = number(&dir.json("run/summary.json")["tuned"]["score"]);
    // A week later there is a third label, and the prompt has changed.
    let gases = (0..12).map(|row| json!({ "note": format!("{row} air"), "label": "gas" }).to_string() + "\n");
    dir.write("later.jsonl", dir.text("test.jsonl") + &gases.collect::<String>());
    dir.write("later.toml", CONFIG.replace("So: ", "Thus").replace("test.jsonl", "later.jsonl"));
    fs::remove_file(dir.path("train.jsonl")).unwrap();
    let evaluation = dir.ok("eval later.toml --adapter run --json --outputs later-out.jsonl").json();
    assert!(evaluation["score"] == tuned / 2.0, "{evaluation}");
    assert_eq!(evaluation["n"], 24, "{evaluation}");
    assert!(dir.read_rows("later-out.jsonl").iter().all(|row| row["text"] != "gas"));
    for flags in ["--adapter run", ""] {
        assert_eq!(dir.ok(&format!("eval run/config.toml --set task.test=later.jsonl --json {flags}")).json()["n"], 24);
    }
}

#[test]
fn a_mix_gets_the_prompt_of_one_expert_or_is_refused() {
    let dir = TestDir::new();
    for name in ["first", "second"] {
        dir.ok(&format!("train task.toml --set task.system={name} --set train.steps=0 --out {name}"));
    }
    dir.run("mix --model model first second --out even").assert_refused(&["weigh the same", "--prompt-from"]);
    for (out, flags, system) in [
        ("heavy", "first=0.3 second=0.7", json!("second")),
        ("named", "first second --prompt-from first", json!("first")),
        ("bare", "first second --prompt-from none", Value::Null),
    ] {
        dir.ok(&format!("mix --model model {flags} --out {out}"));
        assert_eq!(dir.json(&format!("{out}/adapter.json"))["usage"]["system"], system);
    }
}
