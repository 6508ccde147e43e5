//! `report.html`, and the events for TensorBoard.

use super::*;

#[test]
fn a_report_shows_the_run_and_keeps_texts_as_text() {
    const MARKUP: &str = "<script src='http://x'>&</td>";
    let dir = TestDir::new();
    for split in ["train", "validation", "test"].map(|split| format!("{split}.jsonl")) {
        dir.write(&split, dir.text(&split).replace("row ", MARKUP).replace("maybe", "<b>"));
    }
    dir.ok("train task.toml --set 'task.system=</pre><img>' --out run");
    let page = dir.text("run/report.html");
    let summary = dir.json("run/summary.json");
    for part in [
        "Confusion",
        "Mended",
        "Broken",
        "Singular values",
        "Validation accuracy",
        "learning_rate = 0.1",
        "&#60;script src=&#39;",
    ] {
        assert!(page.contains(part), "{part}");
    }
    assert!(["<script", "<img", "<b></", "<link", "url("].iter().all(|part| !page.contains(part)));
    assert!(page.contains(&format!(
        "interval {:+.3} to {:+.3}",
        number(&summary["difference"]["low"]),
        number(&summary["difference"]["high"])
    )));
    let [base, tuned] = ["base", "tuned"].map(|model| dir.read_rows(&format!("run/outputs/test-{model}.jsonl")));
    let mended =
        base.iter().zip(&tuned).filter(|(base, tuned)| number(&tuned["score"]) > number(&base["score"])).count();
    assert!(mended > 0);
    assert!(page.contains(&format!("better on {mended} of 30 rows")));
}

#[test]
fn the_events_hold_each_logged_line_once_after_resuming() {
    let dir = TestDir::new();
    dir.ok("train task.toml --set train.steps=3 --out run");
    dir.ok("train task.toml --set train.steps=5 --out run --resume");
    let bytes = dir.read("run/events.out.tfevents.temper");
    // A TFRecord is a length of 8 bytes, its checksum of 4, the event, and the event's checksum of 4.
    let mut events = Vec::new();
    let mut rest = &bytes[..];
    while let Some((length, after)) = rest.split_first_chunk() {
        let event = &after[4..][..u64::from_le_bytes(*length) as usize];
        events.push(event);
        rest = &after[event.len() + 8..];
    }
    let lines = dir.read_rows("run/metrics.jsonl");
    // The first event only names the version of the file.
    assert_eq!(events.len(), lines.len() + 1);
    for (event, line) in events[1..].iter().zip(lines) {
        let (tag, key) = if line["split"].is_null() { ("train/loss", "loss") } else { ("validation/score", "score") };
        // In protobuf, 0x15 opens the field `simple_value`. The step follows the wall time, at byte 10.
        let scalar = [tag.as_bytes(), &[0x15], &(number(&line[key]) as f32).to_le_bytes()].concat();
        assert_eq!(line["step"], event[10], "{line}");
        assert!(event.windows(scalar.len()).any(|bytes| bytes == scalar), "{line}");
    }
}
