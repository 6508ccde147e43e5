//! The command line's [`Monitor`]. It writes to standard error: progress bars in a terminal, and a few plain lines
//! anywhere else. Only rank 0 shows progress, notes and warnings.

use std::collections::HashMap;
use std::io::Write;
use std::sync::{Mutex, MutexGuard, PoisonError};

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use super::signals;
use super::text::printable;
use crate::distributed::is_main_process;
use crate::util::monitor::{Monitor, Stage};

/// About how many lines a run's steps get where there is no terminal.
const LOGGED_STEPS: u64 = 20;

pub struct Terminal {
    screen: MultiProgress,
    /// The progress bars on the screen, by title.
    bars: Mutex<HashMap<&'static str, ProgressBar>>,
}

impl Terminal {
    pub fn new() -> Self {
        Self { screen: MultiProgress::new(), bars: Mutex::default() }
    }

    /// From now on Ctrl-C, SIGTERM or SIGHUP asks the work to stop, and a second one ends the process.
    pub fn catch_interrupts(&self) {
        if let Err(cause) = signals::stop_gracefully() {
            self.warning(&format!("Ctrl-C will end the work at once, without saving or tidying up: {cause}"));
        }
    }

    /// Prints a line above the progress bars, on any rank.
    pub fn print_line(&self, text: &str) {
        // With standard error closed there is nobody left to tell.
        let _ = self.screen.suspend(|| writeln!(std::io::stderr(), "{}", printable(text)));
    }

    /// Removes all progress bars.
    pub fn clear(&self) {
        for (_, bar) in self.bars().drain() {
            bar.finish_and_clear();
        }
    }

    fn bars(&self) -> MutexGuard<'_, HashMap<&'static str, ProgressBar>> {
        self.bars.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Shows progress where there is no terminal, such as in a log file.
    fn log_progress(&self, stage: Stage, done: u64, total: u64) {
        match stage {
            Stage::Download(file) if done == 0 => self.print_line(&format!("Downloading {file}")),
            Stage::Train(status) if !status.is_empty() && done.is_multiple_of(total.div_ceil(LOGGED_STEPS)) => {
                self.print_line(&format!("Step {done}/{total}: {status}"));
            }
            _ => {}
        }
    }

    /// Moves the bar of `stage`. It appears with the first call, and goes when the stage is complete.
    fn draw_progress(&self, stage: Stage, done: u64, total: u64) {
        let label = BarLabel::for_stage(stage);
        let mut bars = self.bars();
        if done >= total {
            if let Some(bar) = bars.remove(label.title) {
                bar.finish_and_clear();
                self.screen.remove(&bar);
            }
            return;
        }
        let bar = bars.entry(label.title).or_insert_with(|| {
            let bar = self.screen.add(ProgressBar::new(total).with_style(label.style()).with_position(done));
            bar.reset_eta();
            bar
        });
        bar.set_position(done);
        bar.set_message(label.message.to_owned());
    }
}

/// The text around a progress bar.
struct BarLabel<'a> {
    title: &'static str,
    /// An `indicatif` template for how much is done.
    count_template: &'static str,
    message: &'a str,
}

impl<'a> BarLabel<'a> {
    fn for_stage(stage: Stage<'a>) -> Self {
        let counting = |title, message| Self { title, count_template: "{pos}/{len}", message };
        match stage {
            Stage::Download(file) => {
                Self { title: "Downloading", count_template: "{decimal_bytes}/{decimal_total_bytes}", message: file }
            }
            Stage::Load => counting("Loading", "layers"),
            Stage::Decompose => counting("Decomposing", "matrices"),
            Stage::Train(status) => counting("Training", status),
            Stage::Generate => counting("Answering", "prompts"),
            Stage::Score => counting("Scoring", "texts"),
            Stage::Classify => counting("Reading", "texts"),
            Stage::Fit => counting("Fitting", "folds"),
            Stage::Predict => counting("Predicting", "rows"),
            Stage::Export => counting("Writing", "tensors"),
            Stage::Route => counting("Routing", "tokens"),
            Stage::Grade => counting("Grading", "replies"),
        }
    }

    fn style(&self) -> ProgressStyle {
        let template = format!("{:<11} {{bar:24.cyan/blue}} {} {{msg}}  {{eta}} left", self.title, self.count_template);
        ProgressStyle::with_template(&template).expect("a valid template").progress_chars("━╸─")
    }
}

impl Monitor for Terminal {
    fn progress(&self, stage: Stage, done: u64, total: u64) {
        if !is_main_process() {
            return;
        }
        if self.screen.is_hidden() {
            self.log_progress(stage, done, total);
        } else {
            self.draw_progress(stage, done, total);
        }
    }

    fn note(&self, text: &str) {
        if is_main_process() {
            self.print_line(text);
        }
    }

    fn warning(&self, text: &str) {
        self.note(&format!("warning: {text}"));
    }

    fn should_stop(&self) -> bool {
        signals::should_stop()
    }
}
