//! `init`, completions and help.

use super::*;

#[test]
fn the_config_fits_the_file_and_trains() {
    let dir = TestDir::new();
    let rows = |row: &dyn Fn(usize) -> String| (0..30).map(|index| row(index) + "\n").collect::<String>();
    let lines = |row: &dyn Fn(usize) -> Value| rows(&|index| row(index).to_string());
    let turns = |index| json!([{ "role": "user", "content": format!("Hi {index}") }, { "role": "assistant", "content": "Yes" }]);
    for (name, content, expected) in [
        (
            "it's.csv",
            format!(
                "ID;Mail \"body\";Team\n{}",
                rows(&|i| format!("{i};My order {i} is late;{}", ["a\\b", "c"][i % 2]))
            ),
            "choice",
        ),
        ("b.jsonl", lines(&|i| json!({ "messages": turns(i) })), "chat"),
        (
            "c.jsonl",
            lines(
                &|i| json!({ "ask": format!("What of {i}?"), "said": format!("There is much to say about the number {i}.") }),
            ),
            "chat",
        ),
        ("d.jsonl", lines(&|i| json!({ "question": format!("Twice {i}?"), "answer": 2 * i })), "number"),
        ("e.jsonl", lines(&|i| json!({ "question": format!("Name {i}"), "answer": format!("n{i}") })), "exact"),
        (
            "f.jsonl",
            lines(&|i| json!({ "question": format!("Is {i}?"), "choices": ["x", "y"], "answer": i % 2 })),
            "multiple_choice",
        ),
        ("g.jsonl", lines(&|i| json!({ "prompt": format!("Say {i}"), "completion": "so", "reward": i % 3 })), "text"),
        ("i.jsonl", lines(&|i| json!({ "text": format!("Film {i}"), "rating": i as f64 / 2.0 })), "text"),
        ("j.jsonl", lines(&|i| json!({ "prompt": format!("Say {i}"), "reply": "so", "stars": i % 5 })), "text"),
        ("h.txt", rows(&|i| format!("A tale of {i} towns.\n")), "text"),
    ] {
        dir.write(name, content);
        let output = dir.ok(&format!("init \"{name}\" --model model"));
        let (_, config) = output.stdout.trim_end().rsplit_once(" train ").unwrap();
        assert_eq!(dir.ok(&format!("inspect {config} --json")).json()["task"], expected, "{name}");
        dir.ok(&format!("train {config} --set train.steps=1 --set train.batch_size=1 --set task.test="));
    }
    for reinforced in ["d.toml", "f.toml"] {
        assert!(dir.text(reinforced).contains("learning_rate = 0.004"));
    }
    assert!(dir.text("f.toml").contains("kl = 0.1"));
    assert!(dir.text("g.toml").contains("ilql"));
    assert!(dir.text("i.toml").contains("ilql"));
    dir.write(
        "k.jsonl",
        lines(&|i| json!({ "text": format!("Film {i}"), "score": i, "kind": i % 2, "talk": turns(i) })),
    );
    assert!(dir.ok("init k.jsonl --target kind").stdout.contains("a choice among 2 labels"));
    dir.write("l.jsonl", lines(&|i| json!({ "talk": turns(i) })));
    assert!(dir.ok("init l.jsonl --input talk").stdout.contains("replies to imitate"));
    dir.ok("physics prepare synthetic --stride 19 --out prepared");
    assert!(dir.ok("init prepared").stdout.contains("physics train prepared.toml"));
    dir.run("init h.txt").assert_refused(&["h.toml", "--out"]);
    dir.run("init d.jsonl --target anwser --out x.toml").assert_refused(&["--target", "did you mean `answer`"]);

    dir.ok("init train.jsonl --model model --out elsewhere/task.toml");
    assert_eq!(
        dir.ok("inspect elsewhere/task.toml --json").json()["rows"],
        json!({ "train": 40, "validation": 20, "test": 30 })
    );
    assert!(
        dir.ok(&format!("init {}", quoted_repo_path("tests/reference/physics/si.npz")))
            .stdout
            .contains("physics train si.toml")
    );
}

#[test]
fn every_command_has_an_example_and_a_completion() {
    let dir = TestDir::empty();
    let script = dir.ok("completions bash").stdout;
    let mut commands = vec![String::new()];
    let mut seen = 0;
    while let Some(command) = commands.pop() {
        let help = dir.ok(&format!("{command} --help")).stdout;
        assert!(help.contains(&format!("Example:\n  temper{command}")), "{command}");
        assert!(script.contains(command.rsplit(' ').next().unwrap()));
        let listed = help
            .lines()
            .skip_while(|line| *line != "Commands:")
            .skip(1)
            .map_while(|line| line.split_whitespace().next());
        commands.extend(listed.filter(|name| *name != "help").map(|name| format!("{command} {name}")));
        seen += 1;
    }
    assert!(seen > 20);
}

#[test]
fn labels_are_counted_as_training_counts_them_and_a_name_cannot_drive_the_terminal() {
    let dir = TestDir::new();
    let labels = ["shipping", "shipping.", "SHIPPING", "shipping", "billing"];
    let name = if cfg!(unix) { "a\u{1b}[2Jb.jsonl" } else { "ab.jsonl" };
    dir.write_rows(name, (0..40).map(|row| json!({ "text": format!("Note {row}"), "label": labels[row % 5] })));
    let output = dir.ok(&format!("init '{name}' --model model"));
    assert!(output.stdout.contains("among 2 labels"));
    assert!(output.stdout.contains("The labels are billing, shipping."));
    assert!(!output.stdout.contains('\u{1b}'));
    assert!(!output.stderr.contains('\u{1b}'));
}
