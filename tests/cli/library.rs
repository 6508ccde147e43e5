//! The library's entries for export, mixing, dispatch, routing scores and serving, called in this process.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use temper::{
    Adapter, AdapterSet, ClassifierOptions, Config, ConvertOptions, DispatchMode, ErrorKind, ExpertScore, ExportFormat,
    ExportOptions, GenerateOptions, MixOptions, Model, Monitor, Precision, Prompt, PromptSource, RoutingScores, Start,
    WeightedAdapter,
};

use super::*;

/// A monitor that keeps the warnings, and stops the work once `stop` is set.
#[derive(Default)]
struct Recorder {
    warnings: Mutex<Vec<String>>,
    stop: AtomicBool,
}

impl Monitor for Recorder {
    fn warning(&self, text: &str) {
        self.warnings.lock().unwrap().push(text.to_owned());
    }

    fn should_stop(&self) -> bool {
        self.stop.load(Ordering::Relaxed)
    }
}

fn source(dir: &TestDir, name: &str) -> String {
    dir.path(name).to_str().unwrap().to_owned()
}

fn load_model(dir: &TestDir, name: &str) -> Model {
    Model::load(&source(dir, name), Precision::F32, &()).unwrap()
}

/// Imports an SVF adapter of the tiny model to the folder `out`, which needs no training.
fn import_adapter(dir: &TestDir, out: &str) -> Adapter {
    let mut options = ConvertOptions::default();
    options.description = Some("Rows of any kind".into());
    let file = repo_path("tests/reference/policy_params.pt");
    temper::import(&source(dir, "model"), file, dir.path(out), &options, &()).unwrap()
}

fn logprobs(model: &Model, adapter: Option<&Adapter>) -> Vec<f64> {
    let scored = model.score(&["the steel row 7 30"], adapter, &()).unwrap();
    scored[0].logprobs.iter().map(|&logprob| f64::from(logprob)).collect()
}

#[track_caller]
fn assert_input_error<T: std::fmt::Debug>(result: temper::Result<T>, part: &str) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Input, "{error}");
    assert!(error.to_string().contains(part), "{part:?} is not in: {error}");
}

#[test]
fn merged_and_peft_exports_score_as_the_adapter_does() {
    let dir = TestDir::new();
    let adapter = import_adapter(&dir, "svf");
    let model = load_model(&dir, "model");
    let expected = logprobs(&model, Some(&adapter));
    assert!(max_abs_diff(&expected, &logprobs(&model, None)) > 1e-2);
    let export = |format, out: &str, options: &ExportOptions| {
        temper::export(&source(&dir, "model"), Some(&adapter), format, dir.path(out), options, &())
    };

    let mut options = ExportOptions::default();
    let merged = export(ExportFormat::Merged, "merged", &options).unwrap();
    assert_eq!((merged.precision, merged.rank, merged.relative_error), (Precision::F32, None, 0.0));
    assert!(max_abs_diff(&logprobs(&load_model(&dir, "merged"), None), &expected) < 1e-3);
    assert_input_error(export(ExportFormat::Merged, "merged", &options), "merged");

    assert_eq!(export(ExportFormat::Peft, "lora", &options).unwrap().rank, Some(40));
    let lora = Adapter::load(dir.path("lora")).unwrap();
    assert!(max_abs_diff(&logprobs(&model, Some(&lora)), &expected) < 1e-3);

    options.rank = Some(2);
    let truncated = export(ExportFormat::Peft, "truncated", &options).unwrap();
    assert!(truncated.rank == Some(2) && truncated.relative_error > 0.1 && truncated.relative_error < 1.0);
    assert_input_error(export(ExportFormat::Merged, "new", &options), "no rank");
    options.rank = Some(0);
    assert_input_error(export(ExportFormat::Peft, "new", &options), "at least 1");
}

#[test]
fn an_export_that_is_stopped_leaves_no_folder() {
    let dir = TestDir::new();
    let stopped = Recorder { stop: true.into(), ..Recorder::default() };
    let options = ExportOptions::default();
    let result =
        temper::export(&source(&dir, "model"), None, ExportFormat::Merged, dir.path("out"), &options, &stopped);
    assert_eq!(result.unwrap_err().kind(), ErrorKind::Interrupted);
    assert!(!dir.path("out").exists());
}

#[test]
fn a_mix_follows_its_weights_and_options() {
    let dir = TestDir::new();
    let adapter = import_adapter(&dir, "svf");
    let model = load_model(&dir, "model");
    let mix = |weights: &[f32], out: &str, options: &MixOptions| {
        let parts: Vec<_> = weights.iter().map(|&weight| WeightedAdapter::new(dir.path("svf"), weight)).collect();
        temper::mix(&source(&dir, "model"), &parts, dir.path(out), options, &())
    };

    let mut options = MixOptions::default();
    assert_eq!(logprobs(&model, Some(&mix(&[0.0], "zero", &options).unwrap())), logprobs(&model, None));
    assert_ne!(logprobs(&model, Some(&mix(&[0.5], "half", &options).unwrap())), logprobs(&model, Some(&adapter)));
    options.normalize = true;
    options.description = Some("A blend".into());
    assert_eq!(logprobs(&model, Some(&mix(&[0.5], "whole", &options).unwrap())), logprobs(&model, Some(&adapter)));
    assert_eq!(dir.json("whole/adapter.json")["description"], "A blend");

    assert_input_error(mix(&[], "new", &options), "no adapters");
    assert_input_error(mix(&[f32::NAN], "new", &options), "out of range");
    options.prompt_from = PromptSource::Adapter("svg".into());
    assert_input_error(mix(&[1.0], "new", &options), "did you mean `svf`");
}

#[test]
fn a_transferred_adapter_fits_the_other_model_and_warns_through_the_monitor() {
    let dir = TestDir::new();
    dir.copy_altered_model("other");
    let adapter = import_adapter(&dir, "svf");
    let other = load_model(&dir, "other");
    assert_eq!(other.score(&["row"], Some(&adapter), &()).unwrap_err().kind(), ErrorKind::Input);

    let recorder = Recorder::default();
    let options = ConvertOptions::default();
    let carried = temper::transfer(&source(&dir, "other"), adapter, dir.path("carried"), &options, &recorder).unwrap();
    assert!(max_abs_diff(&logprobs(&other, Some(&carried)), &logprobs(&other, None)) > 1e-2);
    assert_eq!(dir.json("carried/adapter.json")["description"], "Rows of any kind");
    assert!(recorder.warnings.lock().unwrap().iter().any(|warning| warning.contains("may do harm")));
}

#[test]
fn a_trained_classifier_dispatches_each_prompt_to_its_adapter() {
    let dir = TestDir::with_experts();
    let folder = dir.path("experts");
    let load = || AdapterSet::load(&folder, DispatchMode::Classifier, &()).unwrap();
    assert_input_error(load().check_dispatch(), "no classifier");

    dir.write_rows("others.jsonl", (0..50).map(|row| json!({ "text": format!("ÆØ ¿{}?", "é".repeat(1 + row % 7)) })));
    let mut options = ClassifierOptions::default();
    options.other = Some(dir.path("others.jsonl"));
    options.overrides = vec!["train.learning_rate=0.1".into(), "train.steps=100".into()];
    let run = temper::train_classifier(&folder, Start::ResumeOrNew, &options, &()).unwrap();
    assert_eq!((run.folder, run.summary.steps), (folder.join("classifier"), 100));
    assert_input_error(temper::train_classifier(&folder, Start::New, &options, &()), "already exists");

    let adapters = load();
    assert_eq!(adapters.names(), ["digits", "words"]);
    let model = Model::load(&source(&dir, "model"), Precision::Auto, &()).unwrap();
    let inputs = ["7 30 7 30 55", "ÆØ ¿ééé?", "the steel the steel 55"];
    let names = model.dispatch(&inputs, &adapters, &()).unwrap();
    assert_eq!(names, [Some("digits"), None, Some("words")]);

    let prompts = inputs.map(Prompt::user);
    let mut options = GenerateOptions::default();
    options.temperature = 1.0;
    options.max_new_tokens = 8;
    let replies = model.generate_dispatched(&prompts, &adapters, &options, &()).unwrap();
    for (index, name) in names.into_iter().enumerate() {
        let alone = model.generate(&prompts, name.and_then(|name| adapters.get(name)), &options, &()).unwrap();
        assert_eq!(replies[index].adapter.as_deref(), name);
        assert_eq!(replies[index].reply.token_ids, alone[index].token_ids);
    }
}

#[test]
fn routing_scores_are_measured_saved_and_selected_anew() {
    let dir = TestDir::with_chats();
    fs::remove_dir_all(dir.path("model")).unwrap();
    dir.copy_model("granitemoe", "model");
    let selected = temper::score_experts(&Config::load(dir.path("chat.toml"), &[]).unwrap(), &()).unwrap();
    assert!(selected.scores().num_tokens().unwrap() > 0);
    selected.save(dir.path("library")).unwrap();
    assert_input_error(selected.save(dir.path("library")), "library");
    dir.ok("routing score chat.toml --out command");
    for name in ["expert_scores.json", "expert_cfg.json", "experts.svg"] {
        assert_eq!(dir.text(&format!("library/{name}")), dir.text(&format!("command/{name}")));
    }

    let scores = RoutingScores::load(dir.path("library")).unwrap();
    assert_eq!(scores.select(ExpertScore::Token, None).unwrap().experts(), selected.experts());
    assert!(selected.experts()[&1].len() < 5);
    assert_eq!(scores.select(ExpertScore::Gate, Some(2.0)).unwrap().experts()[&1].len(), 5);
    assert_input_error(scores.select(ExpertScore::Gate, Some(0.0)), "above 0");

    dir.write("logs/expert_weights_4.txt", "2\t0\t\t0.5\t0.25\n2\t1\t\t0.25\t0.125\n");
    let from_logs = RoutingScores::from_logs(dir.path("logs"), 3, 2).unwrap().select(ExpertScore::Token, None).unwrap();
    assert_eq!(from_logs.experts()[&4], [2]);
    assert_input_error(RoutingScores::from_logs(dir.path("logs"), 3, 0), "at least 1");
}

#[test]
fn routing_score_honours_the_keys_of_scoring_for_any_kind_of_adapter() {
    let dir = TestDir::with_chats();
    fs::remove_dir_all(dir.path("model")).unwrap();
    dir.copy_model("granitemoe", "model");
    for kind in ["svf", "lora", "full", "experts"] {
        dir.ok(&format!("routing score chat.toml --set adapter.kind={kind} --set adapter.threshold=2 --out {kind}"));
        assert_eq!(dir.json(&format!("{kind}/expert_cfg.json"))["experts"]["1"].as_array().unwrap().len(), 5, "{kind}");
    }
}

#[test]
fn the_callers_choices_set_aside_an_adapters_minimum_length_in_the_library_and_the_command() {
    let dir = TestDir::new();
    import_adapter(&dir, "svf");
    dir.edit_json("svf/adapter.json", |manifest| manifest["usage"]["min_new_tokens"] = 20.into());
    let adapter = Adapter::load(dir.path("svf")).unwrap();
    let mut options = GenerateOptions::default();
    options.choices = vec!["yes".into(), "no".into()];
    let replies = load_model(&dir, "model").generate(&[Prompt::user("row")], Some(&adapter), &options, &()).unwrap();
    assert!(options.choices.contains(&replies[0].text));
    let printed = dir.ok("generate --model model --adapter svf --precision f32 --choice yes --choice no --json row");
    assert_eq!(printed.json()["text"], replies[0].text);
}

#[cfg(feature = "serve")]
mod serving {
    use std::io::{Read, Write};
    use std::net::{SocketAddr, TcpListener, TcpStream};

    use temper::{ServeOptions, Server};

    use super::*;

    fn on_a_free_port() -> ServeOptions {
        let mut options = ServeOptions::default();
        options.address.set_port(0);
        options
    }

    fn post_chat(address: SocketAddr, body: &Value) -> std::io::Result<String> {
        let body = body.to_string();
        let mut stream = TcpStream::connect(address)?;
        write!(stream, "POST /v1/chat/completions HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len())?;
        let mut response = String::new();
        stream.read_to_string(&mut response)?;
        Ok(response)
    }

    #[test]
    fn a_server_tells_its_address_answers_as_generate_does_and_stops_through_its_monitor() {
        let dir = TestDir::new();
        let adapter = import_adapter(&dir, "svf");
        let adapters = AdapterSet::load_named(&[("tuned", &dir.path("svf"))], DispatchMode::Classifier).unwrap();
        let server = Server::bind(&source(&dir, "model"), adapters, on_a_free_port(), &()).unwrap();
        let address = server.local_addr();
        assert!(address.ip().is_loopback() && address.port() != 0);

        let messages = json!([{ "role": "user", "content": "row 1" }]);
        let request = json!({ "model": "tuned", "messages": messages, "temperature": 0, "max_tokens": 8 });
        let recorder = Recorder::default();
        // The server holds a thread of its pool while it runs, so it gets a pool that the other tests do not need.
        let pool = rayon::ThreadPoolBuilder::new().num_threads(1).stack_size(16 << 20).build().unwrap();
        let response = std::thread::scope(|scope| {
            let serving = scope.spawn(|| pool.install(|| server.run(&recorder)));
            let response = post_chat(address, &request);
            recorder.stop.store(true, Ordering::Relaxed);
            serving.join().unwrap().unwrap();
            response.unwrap()
        });

        let (_, body) = response.split_once("\r\n\r\n").unwrap();
        let body: Value = serde_json::from_str(body).unwrap();
        let mut options = GenerateOptions::default();
        options.max_new_tokens = 8;
        let model = Model::load(&source(&dir, "model"), Precision::Auto, &()).unwrap();
        let expected = model.generate(&[Prompt::user("row 1")], Some(&adapter), &options, &()).unwrap();
        assert_eq!(body["choices"][0]["message"]["content"], expected[0].text, "{body}");
    }

    #[test]
    fn bad_options_names_and_ports_are_refused_before_the_model_is_loaded() {
        let dir = TestDir::new();
        import_adapter(&dir, "svf");
        let absent = source(&dir, "absent");
        let bind = |options| Server::bind(&absent, AdapterSet::default(), options, &());

        let mut options = on_a_free_port();
        options.max_queue = 0;
        assert_input_error(bind(options), "max-queue");

        let mut options = on_a_free_port();
        options.api_key = Some("two words".into());
        assert!(!format!("{options:?}").contains("two words"));
        assert_input_error(bind(options), "cannot be sent in a header");

        let taken = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut options = ServeOptions::default();
        options.address = taken.local_addr().unwrap();
        assert!(bind(options).unwrap_err().to_string().contains("cannot listen"));

        let folder = dir.path("svf");
        assert_input_error(AdapterSet::load_named(&[("a", &folder), ("a", &folder)], DispatchMode::Prompt), "is taken");
        let adapters = AdapterSet::load_named(&[("base", &folder)], DispatchMode::Prompt).unwrap();
        assert_input_error(Server::bind(&absent, adapters, on_a_free_port(), &()), "is taken");
    }
}
