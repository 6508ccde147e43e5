//! `init`, completions and help.

use super::*;

#[test]
fn the_config_fits_the_file_and_trains() {
    let desk = TestDir::new();
    let rows = |row: &dyn Fn(usize) -> String| String::from_iter((0..30).map(|index| row(index) + "\n"));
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
        desk.write(name, content);
        let outcome = desk.ok(&format!("init \"{name}\" --model model"));
        let (_, config) = outcome.stdout.trim_end().rsplit_once(" train ").unwrap();
        assert_eq!(desk.ok(&format!("inspect {config} --json")).json()["task"], expected, "{name}");
        desk.ok(&format!("train {config} --set train.steps=1 --set train.batch_size=1 --set task.test="));
    }
    assert!(desk.text("g.toml").contains("ilql") && desk.text("i.toml").contains("ilql"));
    desk.write(
        "k.jsonl",
        lines(&|i| json!({ "text": format!("Film {i}"), "score": i, "kind": i % 2, "talk": turns(i) })),
    );
    assert!(desk.ok("init k.jsonl --target kind").stdout.contains("a choice among 2 labels"));
    desk.write("l.jsonl", lines(&|i| json!({ "talk": turns(i) })));
    assert!(desk.ok("init l.jsonl --input talk").stdout.contains("replies to imitate"));
    desk.ok("physics prepare synthetic --stride 19 --out prepared");
    assert!(desk.ok("init prepared").stdout.contains("physics train prepared.toml"));
    desk.run("init h.txt").assert_refused(&["h.toml", "--out"]);
    desk.run("init d.jsonl --target anwser --out x.toml").assert_refused(&["--target", "did you mean `answer`"]);

    desk.ok("init train.jsonl --model model --out elsewhere/task.toml");
    assert_eq!(
        desk.ok("inspect elsewhere/task.toml --json").json()["rows"],
        json!({ "train": 40, "validation": 20, "test": 30 })
    );
    assert!(
        desk.ok(&format!("init {}", quoted_repo_path("tests/reference/physics/si.npz")))
            .stdout
            .contains("physics train si.toml")
    );
}

#[test]
fn every_command_has_an_example_and_a_completion() {
    let desk = TestDir::empty();
    let (script, mut commands, mut seen) = (desk.ok("completions bash").stdout, vec![String::new()], 0);
    while let Some(command) = commands.pop() {
        let help = desk.ok(&format!("{command} --help")).stdout;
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
    let desk = TestDir::new();
    let labels = ["shipping", "shipping.", "SHIPPING", "shipping", "billing"];
    let name = if cfg!(unix) { "a\u{1b}[2Jb.jsonl" } else { "ab.jsonl" };
    desk.write_rows(name, (0..40).map(|row| json!({ "text": format!("Note {row}"), "label": labels[row % 5] })));
    let outcome = desk.ok(&format!("init '{name}' --model model"));
    assert!(outcome.stdout.contains("among 2 labels") && outcome.stdout.contains("The labels are billing, shipping."));
    assert!(!outcome.stdout.contains('\u{1b}') && !outcome.stderr.contains('\u{1b}'));
}
