//! What REINFORCE makes of its sampled replies, and what it tells of them.

#[cfg(unix)]
use super::rewards::graded_by;
use super::*;

const ROLLOUTS: &str = "outputs/rollouts.jsonl";

#[test]
fn clipped_updates_and_redraws_resume_to_the_same_bytes() {
    let dir = TestDir::new();
    dir.assert_resumes_exactly(
        "train task.toml --set method.updates=3 --set method.redraws=2 --set method.samples=2",
        &[ROLLOUTS],
    );
    assert!(dir.logged("whole", "clipped_tokens").iter().any(|&share| share > 0.0));
    assert!(dir.logged("whole", "redrawn_groups").iter().any(|&count| count > 0.0));
}

#[test]
fn several_updates_start_as_one_does_and_go_further() {
    let dir = TestDir::new();
    let train = "train task.toml --set train.steps=2 --set train.learning_rate=0.01 --set train.batch_size=16";
    dir.ok(&format!("{train} --out one"));
    dir.ok(&format!("{train} --set method.updates=4 --out four"));
    assert_eq!(dir.logged("four", "grad_norm")[0], dir.logged("one", "grad_norm")[0]);
    assert_ne!(dir.logged("four", "grad_norm")[1], dir.logged("one", "grad_norm")[1]);
}

#[test]
fn the_groups_of_steps_that_were_lost_are_not_saved_twice() {
    let dir = TestDir::new();
    dir.ok("train task.toml --set train.steps=4 --out whole");
    dir.ok("train task.toml --set train.steps=2 --out killed");
    let whole = dir.text(&format!("whole/{ROLLOUTS}"));
    dir.write(&format!("killed/{ROLLOUTS}"), &whole[..whole.len() - 9]);
    dir.ok("train killed/config.toml --resume --set train.steps=4");
    assert_eq!(dir.text(&format!("killed/{ROLLOUTS}")), whole);
}

#[cfg(unix)]
#[test]
fn a_cut_reply_can_be_masked_or_penalized() {
    let dir = graded_by(r#"case "$line" in *'"reply":"'[a-z]*) echo 2;; *) echo 1;; esac"#);
    let first_step = |cut_replies: &str| {
        dir.ok(&format!(
            "train task/own.toml --set train.steps=1 --set train.batch_size=2 --set method.cut_replies={cut_replies} --out {cut_replies}"
        ));
        dir.step_metrics(cut_replies).remove(0)
    };
    let kept = first_step("keep");
    assert_eq!(kept["cut_replies"], 1.0);
    assert!(number(&kept["grad_norm"]) > 0.0);
    let masked = first_step("mask");
    assert_eq!(masked["reward"], kept["reward"]);
    assert_eq!(masked["grad_norm"], 0.0);
    assert_eq!(first_step("penalize")["reward"], 0.0);
}

#[cfg(unix)]
#[test]
fn the_parts_of_a_reward_are_saved_and_get_curves() {
    let dir = graded_by(
        r#"case "$line" in *'"reply":"'[a-z]*) x=1;; *) x=0;; esac
        echo "{\"reward\": $x, \"style\": {\"lower\": $x}, \"polite\": true, \"why\": \"<b>so</b>\"}""#,
    );
    dir.ok("train task/own.toml --set train.steps=3 --out run");
    for step in dir.step_metrics("run") {
        assert_eq!(step["reward_parts"], json!({ "style.lower": step["reward"], "polite": 1.0 }));
    }
    let group = &dir.read_rows(&format!("run/{ROLLOUTS}"))[0];
    assert_eq!(group["replies"].as_array().unwrap().len(), 8);
    assert_eq!(group["replies"][0]["details"]["why"], "<b>so</b>");
    let report = dir.text("run/report.html");
    assert!(
        report.contains("&quot;style.lower&quot;") && report.contains("&#60;b&#62;so") && !report.contains("<b>so")
    );
}

#[cfg(unix)]
#[test]
fn a_grader_that_always_gives_0_is_named_in_the_report() {
    let dir = graded_by("echo 0");
    let output = dir.ok("train task/own.toml --set train.steps=3 --out run");
    output.assert_warns("different replies");
    for text in [&output.stdout, &dir.text("run/report.html")] {
        assert!(text.contains("gave every sampled reply the same reward, 0,"), "{text}");
    }
    assert!(dir.text("run/report.html").contains("worst reply"));
}

#[cfg(unix)]
#[test]
fn a_grader_that_a_constant_reply_satisfies_is_named_in_the_report() {
    let dir = graded_by(r#"case "$line" in *'"reply":"a"'*) echo 2;; *'"reply":"'[a-z]*) echo 1;; *) echo 0;; esac"#);
    let output = dir.ok("train task/own.toml --set task.max_new_tokens=1 --set adapter.kind=lora --set train.learning_rate=0.02 --out run");
    output.assert_warns("a typical reply is");
    assert!(output.stderr.contains("\nBest     +") && output.stderr.contains("\nWorst    +"), "{}", output.stderr);
    assert!(number(&dir.json("run/summary.json")["difference"]["low"]) > 0.0);
    for text in [&output.stdout, &dir.text("run/report.html")] {
        assert!(text.contains("a constant reply satisfies the grader"), "{text}");
    }
}
