//! Progress and warnings on standard error: bars in a terminal, and a few plain lines anywhere else. Rank 0 speaks for all.

use std::collections::HashMap;
use std::io::Write;
use std::sync::{Mutex, MutexGuard, PoisonError};

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use super::signals;
use super::text::printable;
use crate::distributed::is_main_process;
use crate::util::monitor::{Monitor, Stage};

/// By title.
type Bars = HashMap<&'static str, ProgressBar>;

pub struct Terminal {
    screen: MultiProgress,
    bars: Mutex<Bars>,
}

impl Terminal {
    pub fn new() -> Self {
        Self { screen: MultiProgress::new(), bars: Mutex::default() }
    }

    /// From now on Ctrl-C, SIGTERM or SIGHUP asks the work to stop, and a second one ends the process.
    pub fn catch_interrupts(&self) {
        if let Err(cause) = signals::catch() {
            self.warning(&format!("Ctrl-C will end the work at once, without saving or tidying up: {cause}"));
        }
    }

    pub fn say(&self, text: &str) {
        // With standard error closed there is nobody left to tell.
        let _ = self.screen.suspend(|| writeln!(std::io::stderr(), "{}", printable(text)));
    }

    pub fn clear(&self) {
        self.bars().drain().for_each(|(_, bar)| bar.finish_and_clear());
    }

    fn bars(&self) -> MutexGuard<'_, Bars> {
        self.bars.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn log(&self, stage: Stage, done: u64, total: u64) {
        match stage {
            Stage::Download(file) if done == 0 => self.say(&format!("Downloading {file}")),
            Stage::Train(status) if !status.is_empty() && done.is_multiple_of(total.div_ceil(20)) => {
                self.say(&format!("Step {done}/{total}: {status}"));
            }
            _ => {}
        }
    }
}

impl Monitor for Terminal {
    fn progress(&self, stage: Stage, done: u64, total: u64) {
        if !is_main_process() {
            return;
        }
        if self.screen.is_hidden() {
            return self.log(stage, done, total);
        }
        const COUNT: &str = "{pos}/{len}";
        let (title, count, message) = match stage {
            Stage::Download(file) => ("Downloading", "{decimal_bytes}/{decimal_total_bytes}", file),
            Stage::Load => ("Loading", COUNT, "layers"),
            Stage::Decompose => ("Decomposing", COUNT, "matrices"),
            Stage::Train(status) => ("Training", COUNT, status),
            Stage::Generate => ("Answering", COUNT, "prompts"),
            Stage::Score => ("Scoring", COUNT, "texts"),
            Stage::Export => ("Writing", COUNT, "tensors"),
            Stage::Route => ("Routing", COUNT, "tokens"),
            Stage::Grade => ("Grading", COUNT, "replies"),
        };
        let mut bars = self.bars();
        if done >= total {
            if let Some(bar) = bars.remove(title) {
                bar.finish_and_clear();
                self.screen.remove(&bar);
            }
            return;
        }
        let bar = bars.entry(title).or_insert_with(|| {
            let template = format!("{title:<11} {{bar:24.cyan/blue}} {count} {{msg}}  {{eta}} left");
            let style = ProgressStyle::with_template(&template).expect("a valid template").progress_chars("━╸─");
            let bar = self.screen.add(ProgressBar::new(total).with_style(style).with_position(done));
            bar.reset_eta();
            bar
        });
        bar.set_position(done);
        bar.set_message(message.to_owned());
    }

    fn note(&self, text: &str) {
        if is_main_process() {
            self.say(text);
        }
    }

    fn warning(&self, text: &str) {
        self.note(&format!("warning: {text}"));
    }

    fn should_stop(&self) -> bool {
        signals::should_stop()
    }
}
