//! Every reader on seeded mutations of good input. It may refuse, with a help that a user can act on, but it may
//! neither panic nor hang.
//!
//! `TEMPER_FUZZ_SECONDS` makes each test go on with further seeds for that long. The input of a failure is left in a
//! temporary folder.

mod harness;
mod mutation;

use std::fs;
use std::path::Path;

use harness::{Corpus, fuzz, repo_path};

use crate::adapter::Adapter;
use crate::adapter::esft::ExpertSelection;
use crate::checkpoint::Weights;
use crate::config::{Config, Precision};
use crate::data::{Conversation, Row, Tokenizer, conversation_with_tools, read_messages, read_rows};
use crate::generate::read_transitions;
use crate::physics::data::{ReadOptions, Record};
use crate::physics::spec::NetworkSpec;
use crate::physics::units::Quantity;
use crate::pretrained::ModelFiles;
use crate::routing::ExpertScores;
use crate::serve::request::{CompletionRequest, Endpoint};
use crate::task::{Split, Task};
use crate::util::error::Result;
use crate::util::files::read_text;
use crate::{init, physics};

/// A JSON object that is valid both as a row of conversations and as a request to either endpoint of the server.
const CONVERSATION: &str = r#"{"model": "m", "prompt": ["a"], "stop": "x", "max_tokens": 5, "tools": [{"name": "f"}], "messages": [{"role": "user", "content": [{"text": "Hi"}]},
        {"role": "assistant", "weight": 1, "tool_calls": [{"function": {"name": "f", "arguments": "{\"x\": 1}"}}]}, {"from": "observation", "value": {"y": 2}}]}"#;

fn tokenizer_of(tiny_model: &str) -> Tokenizer {
    ModelFiles::open(repo_path("models").join(tiny_model).to_str().unwrap(), None, &()).unwrap().tokenizer
}

fn conversation_in(row: &Row) -> Result<Conversation> {
    conversation_with_tools(row, read_messages(row, "messages")?)
}

#[test]
fn tables_conversations_and_requests() {
    let corpus = Corpus::new();
    corpus.copy("tests/reference/rows.parquet", "rows.parquet");
    corpus.copy("tests/reference/labelled.arrow", "labelled.arrow");
    corpus.copy("models/qwen3/chat_template.jinja", "a.jinja");
    let tokenizer = tokenizer_of("qwen3");

    let generate_config = |path: &Path| {
        let options = init::InitOptions { data: vec![path.to_owned()], ..Default::default() };
        init::generate_config(&options, path, "m", None, &()).map(drop)
    };
    let read_table = |path: &Path| read_rows(path, &[], &()).map(drop);
    let encode_conversations = |path: &Path| {
        let tokenizer = tokenizer.with_plain_template();
        for row in read_rows(path, &[], &())? {
            tokenizer.encode_sample(&conversation_in(&row)?, true, &[1], &row.location)?;
        }
        Ok(())
    };
    let render_template = |path: &Path| {
        let row = Row::new("a row", serde_json::from_str(CONVERSATION).unwrap());
        let mut conversation = conversation_in(&row)?;
        conversation.messages.truncate(1);
        tokenizer.with_template("a template", &read_text(path)?).encode_chat(&conversation, "", &row.location).map(drop)
    };
    let parse_request = |path: &Path| {
        for endpoint in [Endpoint::Chat, Endpoint::Text] {
            // The server's own refusals are HTTP errors, which have no help.
            if let Ok(request) = CompletionRequest::parse(&fs::read(path).unwrap(), endpoint, 100, 0) {
                request.options.check()?;
            }
        }
        Ok(())
    };

    let csv = "Title\r\ntext;label\r\n\"a \"\"b\"\"\nc\";1,5\r\nd e;2\r\n";
    let rated =
        r#"[{"prompt": "a b", "completion": "c", "reward": 1.5}, {"prompt": "d", "completion": "é", "reward": 0}]"#;
    fuzz(&[
        corpus.new_file("a.csv", csv, &generate_config),
        corpus.new_file("a.json", rated, &generate_config),
        corpus.new_file("a.txt", "One text.\n\nAnother\ntext.\n", &generate_config),
        corpus.new_file("a.jsonl", CONVERSATION.replace('\n', ""), &encode_conversations),
        corpus.new_file("request", CONVERSATION, &parse_request),
        corpus.existing_file("rows.parquet", &read_table),
        corpus.existing_file("labelled.arrow", &read_table),
        corpus.new_file("b.json", r#"{"a": {"0": "x y", "1": NaN}, "b": {"0": [1], "1": 2}}"#, &generate_config),
        corpus.existing_file("a.jinja", &render_template),
    ]);
}

#[test]
fn configs_and_answers() {
    let corpus = Corpus::new();
    corpus.copy("configs/quickstart.toml", "task.toml");
    corpus.copy("configs/physics.toml", "physics.toml");
    let row = r#"{"question": "Which?", "choices": ["1/2", "b"], "answer": "1/2"}"#;
    fs::write(corpus.path("row.jsonl"), row).unwrap();
    let configs = ["number", "math", "multiple_choice"].map(|kind| {
        fs::write(corpus.path("graded.toml"), format!("task = {{ kind = '{kind}', test = 'row.jsonl' }}")).unwrap();
        Config::load(corpus.path("graded.toml"), &[]).unwrap()
    });
    let tasks = configs.each_ref().map(|config| Task::load(config, &()).unwrap());

    let load_config = |path: &Path| Config::load(path, &[]).map(drop);
    let load_physics_config = |path: &Path| physics::Config::load(path, &[]).map(drop);
    // The text goes to the parser of physical units, and as a reply to each grader.
    let parse_text = |path: &Path| {
        let text = String::from_utf8_lossy(&fs::read(path).unwrap()).into_owned();
        Quantity::Moistening.conversion(&text);
        for task in &tasks {
            task.grade_local(&[(&task.examples(Split::Test)[0], &text)], &())?;
        }
        Ok(())
    };

    let yaml = "seed: &a 3\ndata: {file: d, test: [e, {path: f}], variables: {s: [x, {name: z, sign: -1}]}}\ntrain:\n  epochs: *a\n  learning_rate: 1e-3\n";
    fuzz(&[
        corpus.existing_file("task.toml", &load_config),
        corpus.existing_file("physics.toml", &load_physics_config),
        corpus.new_file("a.yaml", yaml, &load_physics_config),
        corpus.new_file("formula", r"So $\boxed{\dfrac{\sqrt{2}^{2}}{4 \cdot (3-2)}}$", &parse_text),
        corpus.new_file("number", "The answer is (A), or #### -1,234.5e2 %", &parse_text),
        corpus.new_file("units", "kg kg**-1 s^-1", &parse_text),
    ]);
}

/// Opens a model, uses its tokenizer, and reads a few of its tensors.
fn open_model(source: &Path) -> Result<()> {
    let mut files = ModelFiles::open(source.to_str().unwrap(), None, &())?;
    let token_ids = files.tokenizer.encode("A tést", &"a text")?;
    files.tokenizer.decode(&token_ids);
    let (weights, _) = files.open_weights(Precision::Auto, &())?;
    for name in weights.names().take(5) {
        weights.read(name, weights.shape(name))?;
    }
    Ok(())
}

#[test]
fn models_and_adapters() {
    const MEGATRON_SHARD: &str = "nemo/megatron_gpt-loss=3.10-step=200.ckpt";
    let corpus = Corpus::new();
    corpus.copy("models/deepseek-v2", "sparse");
    corpus.copy("tests/reference/ilql/trlx", "trlx");
    corpus.copy("tests/reference/ilql/whole", "nemo");
    corpus.copy("tests/reference/ilql/trlx/tokenizer.json", "nemo/tokenizer.json");
    corpus.copy("tests/reference/ilql/odd-legacy.pt", "legacy.bin");
    corpus.copy("tests/reference/peft-varied", "peft");
    corpus.copy("tests/stored/1/run/adapter", "svf");
    fs::create_dir(corpus.path("logs")).unwrap();
    let mut nemo_archive = tar::Builder::new(Vec::new());
    nemo_archive.append_path_with_name(corpus.path(MEGATRON_SHARD), "model_weights.ckpt").unwrap();
    nemo_archive.append_path_with_name(corpus.path("nemo/megatron.yaml"), "model_config.yaml").unwrap();
    nemo_archive.append_path_with_name(corpus.path("nemo/tokenizer.json"), "tokenizer.json").unwrap();
    let tokenizer = tokenizer_of("llama");

    let open_model_folder = |file: &Path| open_model(file.parent().unwrap());
    let load_adapter_folder = |file: &Path| Adapter::load(file.parent().unwrap()).map(drop);
    let open_weights = |path: &Path| Weights::open_file(path).map(drop);
    let read_selection = |path: &Path| ExpertSelection::read(path).map(drop);
    let read_mask = |path: &Path| read_transitions(path, &tokenizer, 301).map(drop);
    let read_logs_folder = |file: &Path| ExpertScores::from_logs(file.parent().unwrap(), 4, 2).map(drop);

    fuzz(&[
        corpus.existing_file("sparse/config.json", &open_model_folder),
        corpus.existing_file("sparse/model.safetensors", &open_model_folder),
        corpus.existing_file("sparse/tokenizer.json", &open_model_folder),
        corpus.existing_file("sparse/tokenizer_config.json", &open_model_folder),
        corpus.existing_file("trlx/pytorch_model.bin", &open_model_folder),
        corpus.existing_file("nemo/megatron.yaml", &open_model_folder),
        corpus.existing_file(MEGATRON_SHARD, &open_model_folder),
        corpus.new_file("a.nemo", nemo_archive.into_inner().unwrap(), &open_model),
        corpus.existing_file("legacy.bin", &open_weights),
        corpus.existing_file("peft/adapter_config.json", &load_adapter_folder),
        corpus.existing_file("peft/adapter_model.safetensors", &load_adapter_folder),
        corpus.existing_file("svf/adapter.json", &load_adapter_folder),
        corpus.existing_file("svf/adapter.safetensors", &load_adapter_folder),
        corpus.new_file("selection.json", r#"{"experts": {"1": [0, 3]}, "shared_experts": false}"#, &read_selection),
        corpus.new_file("mask.json", r#"{"a": ["b", "c"], "b": ["a"]}"#, &read_mask),
        corpus.new_file("logs/expert_weights_1.txt", "0\t1\t2\t3\t\t0.5\t0.25\t0.5\t0.125\n", &read_logs_folder),
    ]);
}

#[test]
fn physics_records_and_networks() {
    let corpus = Corpus::new();
    corpus.copy("tests/reference/physics", "");
    corpus.copy("tests/stored/1/physics.safetensors", "physics.safetensors");
    let variables = toml::from_str(&fs::read_to_string(corpus.path("mapping.toml")).unwrap()).unwrap();
    let options = ReadOptions { variables, ..ReadOptions::default() };

    let read_record = |path: &Path| Record::read(path, &options, &()).map(drop);
    let load_network = |path: &Path| NetworkSpec::load(path).map(drop);
    let analyse_jacobian = |path: &Path| physics::eval::jacobian::read(path)?.stability().map(drop);

    let block = r#"{"s": [[1e-6, 0], [0, 0]], "q": [[0, 2e-6], [0, 0]]}"#;
    let base_state = r#"{"SLI": [300, 310], "QT": [9, 2], "density": [1.1, 0.8], "height_center": [500, 4000]}"#;
    let jacobian = format!(r#"{{"panes": {{"s": {block}, "q": {block}}}, "base_state": {base_state}}}"#);
    fuzz(&[
        corpus.existing_file("si.npz", &read_record),
        corpus.existing_file("per_step.npz", &read_record),
        corpus.existing_file("model.nc", &read_record),
        corpus.existing_file("classic.nc", &read_record),
        corpus.existing_file("physics.safetensors", &load_network),
        corpus.new_file("m.json", jacobian, &analyse_jacobian),
    ]);
}
