//! Collects the errors of single rows, so that the user learns of them all at once.

use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

/// The most rows that a message lists.
const MAX_LISTED: usize = 20;

/// The rows that cannot be used.
#[derive(Default)]
pub struct BadRows {
    count: usize,
    /// The errors of the first of them.
    listed: Vec<Error>,
    /// Whether the search was given up before the last row.
    pub has_unchecked_rows: bool,
}

impl BadRows {
    pub fn push(&mut self, error: Error) {
        self.count += 1;
        if self.listed.len() < MAX_LISTED {
            self.listed.push(error);
        }
    }

    /// Returns what was made of a good row, or records the error of a bad one.
    pub fn keep_ok<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.push(error)).ok()
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// Returns one error for all the rows, if there are any. The `alternative` is added to its help.
    pub fn refuse(&self, alternative: Option<&str>) -> Result<()> {
        let Some(first) = self.listed.first() else { return Ok(()) };
        // The same error for several rows has its cause elsewhere, as in the chat template.
        if self.count > 1 && self.listed.iter().all(|error| error.headline() == first.headline()) {
            return Err(first.clone());
        }
        let mut helps: Vec<&str> = Vec::new();
        for help in self.listed.iter().map(Error::help).chain(alternative) {
            if !helps.contains(&help) {
                helps.push(help);
            }
        }
        let message = match self.count {
            1 => first.headline().to_owned(),
            count if self.has_unchecked_rows => format!("at least {count} rows cannot be used:{}", self.list()),
            count => format!("{count} rows cannot be used:{}", self.list()),
        };
        Err(Error::about_several(message, helps.join("\n        ")))
    }

    /// Returns whether `error` is what [`Self::refuse`] gave for these rows.
    pub fn is_reported_by(&self, error: &Error) -> bool {
        self.refuse(None).is_err_and(|refusal| refusal.headline() == error.headline())
    }

    /// Tells the user that the rows are left out, if there are any.
    pub fn warn_of_skipping(&self, monitor: &dyn Monitor) {
        match self.count {
            0 => {}
            1 => monitor.warning(&format!("1 bad row is skipped:{}", self.list())),
            count => monitor.warning(&format!("{count} bad rows are skipped:{}", self.list())),
        }
    }

    /// Returns an indented line for each listed row, each after a line break.
    fn list(&self) -> String {
        let mut lines: String = self.listed.iter().map(|error| format!("\n  {}", error.headline())).collect();
        if self.count > self.listed.len() {
            lines += &format!("\n  and {} more", self.count - self.listed.len());
        }
        lines
    }
}
