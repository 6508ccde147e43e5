//! Every reader on seeded mutations of good input: it may refuse, with a remedy, but may neither panic nor hang.
//!
//! `TEMPER_FUZZ_SECONDS` has each test go on with further seeds for that long. The input of a failure is left in the temporary folder.

use std::fs;
use std::time::{Duration, Instant};

use rand::RngExt;
use rand::seq::IndexedRandom;

use super::*;
use crate::adapter::Adapter;
use crate::checkpoint::Weights;
use crate::data::{Conversation, Row, Table, read_messages, read_tools};
use crate::physics::config::DataSettings;
use crate::physics::data::Record;
use crate::physics::spec::NetworkSpec;
use crate::physics::units::Quantity;
use crate::serve::request::{CompletionRequest, Endpoint};
use crate::task::{Split, Task};
use crate::util::error::Result;
use crate::util::files::read_text;
use crate::{Config, init, physics};

const ROUNDS: u64 = 150;
const SPLICES: [&str; 24] = [
    "0",
    "-1",
    "1e999",
    "4294967296",
    "18446744073709551615",
    "99999",
    "null",
    "[]",
    "{}",
    "\"",
    "\\",
    "[[[[",
    "((((",
    "\n",
    ",",
    "é",
    "\u{feff}",
    "\0",
    "\\frac{",
    "\\boxed{",
    "^",
    "${",
    "*a",
    "/",
];

fn mutated(original: &[u8], round: u64) -> Vec<u8> {
    let (mut random, mut bytes) = (stream(round, "mutation", &[]), original.to_vec());
    for _ in 0..random.random_range(1..4) {
        // Headers lie at either end of a binary file.
        let (len, near) = (bytes.len(), random.random_range(0..=bytes.len().min(1500)));
        let at = [near, len - near, random.random_range(0..=len)][random.random_range(0..3)];
        let end = len.min(at + random.random_range(0..12));
        let digits = at + bytes[at..].iter().position(u8::is_ascii_digit).unwrap_or(0);
        let splice = SPLICES.choose(&mut random).unwrap().bytes();
        match random.random_range(0..12) {
            0 => bytes.truncate(at),
            1 => drop(bytes.drain(at..end)),
            2 => drop(bytes.splice(at..at, bytes[at..end].repeat(random.random_range(1..3000)))),
            3 | 4 => drop(bytes.splice(at..end, splice)),
            5 | 6 => drop(bytes.splice(digits..len.min(digits + 1), splice)),
            7 => bytes[at..end].fill([0, 0x7f, 0xff][random.random_range(0..3)]),
            8 => bytes.get_mut(digits).into_iter().for_each(|byte| *byte = random.random_range(b'0'..=b'9')),
            _ => bytes.get_mut(at).into_iter().for_each(|byte| *byte = random.random()),
        }
    }
    bytes
}

/// A path, its good content, and what reads it.
type Target<'a> = (PathBuf, Vec<u8>, &'a dyn Fn(&Path) -> Result<()>);

fn fuzz(targets: &[Target]) {
    let (started, seconds) =
        (Instant::now(), std::env::var("TEMPER_FUZZ_SECONDS").map_or(0, |seconds| seconds.parse().unwrap()));
    let (mut refused, mut tried) = (0, 0);
    for (path, original, read) in targets {
        fs::write(path, original).unwrap();
        read(path).unwrap();
    }
    for round in (0..).take_while(|&round| round < ROUNDS || started.elapsed() < Duration::from_secs(seconds)) {
        for (path, original, read) in targets {
            fs::write(path, mutated(original, round)).unwrap();
            let began = Instant::now();
            if let Err(error) = read(path) {
                assert!(error.to_string().contains("\n  help: "), "{error}");
                refused += 1;
            }
            assert!(
                seconds == 0 || began.elapsed() < Duration::from_secs(5),
                "{} hangs in round {round}",
                path.display()
            );
            fs::write(path, original).unwrap();
            tried += 1;
        }
    }
    println!("{refused} of {tried} inputs were refused");
    assert!(refused > 0 && refused < tried);
}

/// A folder with copies of some of the project's files, which is kept if `work` fails.
fn with_copies(sources: &[(&str, &str)], work: impl FnOnce(&Path)) {
    fn copy(from: &Path, to: &Path) {
        let Ok(entries) = fs::read_dir(from) else { return fs::write(to, fs::read(from).unwrap()).unwrap() };
        fs::create_dir_all(to).unwrap();
        entries.map(|entry| entry.unwrap()).for_each(|entry| copy(&entry.path(), &to.join(entry.file_name())));
    }
    let folder = tempfile::Builder::new().prefix("temper-fuzz").tempdir().unwrap().keep();
    sources.iter().for_each(|(from, to)| copy(&Path::new(env!("CARGO_MANIFEST_DIR")).join(from), &folder.join(to)));
    work(&folder);
    fs::remove_dir_all(folder).unwrap();
}

fn file<'a>(folder: &Path, name: &str, read: &'a dyn Fn(&Path) -> Result<()>) -> Target<'a> {
    (folder.join(name), fs::read(folder.join(name)).unwrap(), read)
}

#[test]
fn tables_conversations_and_requests() {
    const TURNS: &str = r#"{"model": "m", "prompt": ["a"], "stop": "x", "max_tokens": 5, "tools": [{"name": "f"}], "messages": [{"role": "user", "content": [{"text": "Hi"}]},
        {"role": "assistant", "weight": 1, "tool_calls": [{"function": {"name": "f", "arguments": "{\"x\": 1}"}}]}, {"from": "observation", "value": {"y": 2}}]}"#;
    let sources = [("tests/reference/rows.parquet", "rows.parquet"), ("models/qwen3/chat_template.jinja", "a.jinja")];
    with_copies(&sources, |folder| {
        let table = |path: &Path| init::generate_config(path, path, "m", Default::default(), &()).map(drop);
        let parquet = |path: &Path| Table::read(path, &[], &()).map(drop);
        let qwen = ModelFiles::open(super::model_dir("qwen3").to_str().unwrap(), None, &()).unwrap().tokenizer;
        let turns = |path: &Path| {
            let tokenizer = qwen.with_plain_template();
            for row in Table::read(path, &[], &())?.rows {
                let talk = Conversation { messages: read_messages(&row, "messages")?, tools: read_tools(&row)? };
                tokenizer.encode_sample(&talk, true, &[1], &row.location)?;
            }
            Ok(())
        };

        let template = |path: &Path| {
            let row = Row::new("a row", serde_json::from_str(TURNS).unwrap());
            let talk =
                Conversation { messages: read_messages(&row, "messages")?[..1].to_vec(), tools: read_tools(&row)? };
            qwen.with_template("a template", &read_text(path)?).encode_chat(&talk, "", &row.location).map(drop)
        };
        let request = |path: &Path| {
            let orders = [Endpoint::Chat, Endpoint::Text]
                .map(|route| CompletionRequest::parse(&fs::read(path).unwrap(), route, 100, 0));
            orders.iter().flatten().try_for_each(|order| order.options.check())
        };
        fuzz(&[
            (folder.join("a.csv"), "Title\r\ntext;label\r\n\"a \"\"b\"\"\nc\";1,5\r\nd e;2\r\n".into(), &table),
            (folder.join("a.json"), r#"[{"prompt": "a b", "completion": "c", "reward": 1.5}, {"prompt": "d", "completion": "é", "reward": 0}]"#.into(), &table),
            (folder.join("a.txt"), "One text.\n\nAnother\ntext.\n".into(), &table),
            (folder.join("a.jsonl"), TURNS.replace('\n', "").into(), &turns),
            (folder.join("request"), TURNS.into(), &request),
            file(folder, "rows.parquet", &parquet),
            file(folder, "a.jinja", &template),
        ]);
    });
}

#[test]
fn configs_and_answers() {
    with_copies(&[("configs/quickstart.toml", "task.toml"), ("configs/physics.toml", "physics.toml")], |folder| {
        let row = r#"{"question": "Which?", "choices": ["1/2", "b"], "answer": "1/2"}"#;
        fs::write(folder.join("row.jsonl"), row).unwrap();
        let configs = ["number", "math", "multiple_choice"].map(|kind| {
            fs::write(folder.join("graded.toml"), format!("task = {{ kind = '{kind}', test = 'row.jsonl' }}")).unwrap();
            Config::load(folder.join("graded.toml"), &[]).unwrap()
        });
        let tasks = configs.each_ref().map(|config| Task::load(config, &()).unwrap());
        let answer = |path: &Path| {
            let text = String::from_utf8_lossy(&fs::read(path).unwrap()).into_owned();
            Quantity::Moistening.conversion(&text);
            tasks
                .iter()
                .try_for_each(|task| task.grade_local(&[(&task.examples(Split::Test)[0], &text)], &()).map(drop))
        };
        let (task, physics) =
            (|path: &Path| Config::load(path, &[]).map(drop), |path: &Path| physics::Config::load(path, &[]).map(drop));
        fuzz(&[
            file(folder, "task.toml", &task),
            file(folder, "physics.toml", &physics),
            (folder.join("a.yaml"), "seed: &a 3\ndata: {root: d, variables: {s: [x, {name: z, sign: -1}]}}\ntrain:\n  epochs: *a\n  lr: 1e-3\n".into(), &physics),
            (folder.join("formula"), r"So $\boxed{\dfrac{\sqrt{2}^{2}}{4 \cdot (3-2)}}$".into(), &answer),
            (folder.join("number"), "The answer is (A), or #### -1,234.5e2 %".into(), &answer),
            (folder.join("units"), "kg kg**-1 s^-1".into(), &answer),
        ]);
    });
}

#[test]
fn models_and_adapters() {
    const SHARD: &str = "nemo/megatron_gpt-loss=3.10-step=200.ckpt";
    let sources = [
        ("models/deepseek-v2", "sparse"),
        ("tests/reference/ilql/trlx", "trlx"),
        ("tests/reference/ilql/whole", "nemo"),
        ("tests/reference/ilql/trlx/tokenizer.json", "nemo/tokenizer.json"),
        ("tests/reference/ilql/odd-legacy.pt", "legacy.bin"),
        ("tests/reference/peft-varied", "peft"),
        ("tests/stored/1/run/adapter", "expert"),
    ];
    with_copies(&sources, |folder| {
        let whole = |path: &Path| {
            let mut files = ModelFiles::open(path.to_str().unwrap(), None, &())?;
            files.tokenizer.encode("A tést", &"a text").map(|tokens| files.tokenizer.decode(&tokens))?;
            let (weights, _) = files.open_weights(Precision::Auto, &())?;
            weights.names().take(5).try_for_each(|name| weights.read(name, weights.shape(name)).map(drop))
        };
        let model = |path: &Path| whole(path.parent().unwrap());
        let mut archive = tar::Builder::new(Vec::new());
        for (from, to) in [
            (SHARD, "model_weights.ckpt"),
            ("nemo/megatron.yaml", "model_config.yaml"),
            ("nemo/tokenizer.json", "tokenizer.json"),
        ] {
            archive.append_path_with_name(folder.join(from), to).unwrap();
        }
        let pickled = |path: &Path| Weights::open_file(path.to_owned()).map(drop);
        let adapter = |path: &Path| Adapter::load(path.parent().unwrap()).map(drop);
        let selection = |path: &Path| crate::adapter::esft::ExpertSelection::read(path).map(drop);
        let tokenizer = ModelFiles::open(super::model_dir("llama").to_str().unwrap(), None, &()).unwrap().tokenizer;
        let mask = |path: &Path| crate::generate::read_transitions(path, &tokenizer, 301).map(drop);
        let logs = |path: &Path| crate::routing::ExpertScores::from_logs(path.parent().unwrap(), 4, 2).map(drop);
        fs::create_dir(folder.join("logs")).unwrap();
        let of_models = [
            "sparse/config.json",
            "sparse/model.safetensors",
            "sparse/tokenizer.json",
            "sparse/tokenizer_config.json",
            "trlx/pytorch_model.bin",
            "nemo/megatron.yaml",
        ];
        let of_adapters = [
            "peft/adapter_config.json",
            "peft/adapter_model.safetensors",
            "expert/adapter.json",
            "expert/adapter.safetensors",
        ];
        let mut targets = Vec::from_iter(of_models.map(|name| file(folder, name, &model)));
        targets.extend(of_adapters.map(|name| file(folder, name, &adapter)));
        targets.extend([
            file(folder, SHARD, &model),
            (folder.join("a.nemo"), archive.into_inner().unwrap(), &whole),
            file(folder, "legacy.bin", &pickled),
            (
                folder.join("selection.json"),
                r#"{"experts": {"1": [0, 3]}, "shared_experts": false}"#.into(),
                &selection,
            ),
            (folder.join("mask.json"), r#"{"a": ["b", "c"], "b": ["a"]}"#.into(), &mask),
            (folder.join("logs/expert_weights_1.txt"), "0\t1\t2\t3\t\t0.5\t0.25\t0.5\t0.125\n".into(), &logs),
        ]);
        fuzz(&targets);
    });
}

#[test]
fn records_and_networks() {
    let sources = [("tests/reference/physics", ""), ("tests/stored/1/physics.safetensors", "physics.safetensors")];
    with_copies(&sources, |folder| {
        let variables = toml::from_str(&fs::read_to_string(folder.join("mapping.toml")).unwrap()).unwrap();
        let settings = DataSettings { variables, ..DataSettings::default() };
        let record = |path: &Path| Record::read(path, &settings, &()).map(drop);
        let design = |path: &Path| NetworkSpec::load(path).map(drop);
        let jacobian = |path: &Path| physics::eval::jacobian::read(path)?.stability().map(drop);
        let block = r#"{"s": [[1e-6, 0], [0, 0]], "q": [[0, 2e-6], [0, 0]]}"#;
        let base = r#"{"SLI": [300, 310], "QT": [9, 2], "density": [1.1, 0.8], "height_center": [500, 4000]}"#;
        let mut targets = Vec::from_iter(
            ["si.npz", "per_step.npz", "model.nc", "classic.nc"].map(|name| file(folder, name, &record)),
        );
        targets.push(file(folder, "physics.safetensors", &design));
        targets.push((
            folder.join("m.json"),
            format!(r#"{{"panes": {{"s": {block}, "q": {block}}}, "base_state": {base}}}"#).into(),
            &jacobian,
        ));
        fuzz(&targets);
    });
}
