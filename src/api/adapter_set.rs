//! Several named adapters of one model, for dispatch and for serving.

use std::fmt;
use std::path::Path;

use crate::adapter::Adapter;
use crate::task::dispatch::{AdapterRouter, DispatchMode, RouteTarget};
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

/// Named adapters of one model, and the way to pick among them for an input. The default set is empty.
///
/// [`Model::dispatch`](crate::Model::dispatch) picks from a set, and the server offers each adapter under its name.
pub struct AdapterSet {
    pub(crate) router: AdapterRouter,
}

impl AdapterSet {
    /// Loads each run folder or adapter folder in `folder`, under that subfolder's name. Under
    /// [`DispatchMode::Prompt`], each adapter needs a description.
    ///
    /// [`DispatchMode::Classifier`] uses the classifier that [`train_classifier`](crate::train_classifier) left in
    /// `folder`. A set without a usable classifier still loads, and [`AdapterSet::check_dispatch`] says what is wrong
    /// with it.
    ///
    /// ```no_run
    /// use temper::{AdapterSet, DispatchMode};
    ///
    /// let adapters = AdapterSet::load("experts", DispatchMode::Classifier, &())?;
    /// println!("{}", adapters.names().join(", "));
    /// # Ok::<(), temper::Error>(())
    /// ```
    pub fn load(folder: impl AsRef<Path>, mode: DispatchMode, monitor: &dyn Monitor) -> Result<Self> {
        Ok(Self { router: AdapterRouter::load(folder.as_ref(), mode, monitor)? })
    }

    /// Loads the adapter of each `(name, folder)` pair.
    ///
    /// Adapters that share no folder have no classifier, so only [`DispatchMode::Prompt`] can pick among them. In the
    /// other mode they can be used by name alone.
    ///
    /// ```no_run
    /// use std::path::Path;
    /// use temper::{AdapterSet, DispatchMode};
    ///
    /// let folders = [("support", Path::new("runs/support")), ("reviews", Path::new("runs/reviews"))];
    /// let adapters = AdapterSet::load_named(&folders, DispatchMode::Prompt)?;
    /// # Ok::<(), temper::Error>(())
    /// ```
    pub fn load_named(folders: &[(&str, &Path)], mode: DispatchMode) -> Result<Self> {
        let mut targets: Vec<RouteTarget> = Vec::new();
        for &(name, folder) in folders {
            let adapter = Adapter::load(folder)?;
            if targets.iter().any(|target| target.name == name) {
                return Err(name_taken_error(name, folder));
            }
            targets.push(RouteTarget { name: name.to_owned(), folder: folder.to_owned(), adapter });
        }
        Ok(Self { router: AdapterRouter::from_targets(targets, mode) })
    }

    /// Returns the adapters' names. The classifier is not among them.
    pub fn names(&self) -> Vec<&str> {
        self.router.targets.iter().map(|target| target.name.as_str()).collect()
    }

    /// Returns the adapter with this name.
    pub fn get(&self, name: &str) -> Option<&Adapter> {
        self.router.targets.iter().find(|target| target.name == name).map(|target| &target.adapter)
    }

    /// Returns an error if the set is to be dispatched by a classifier, and that is missing, unfinished, trained for
    /// other adapters, or worse than chance.
    pub fn check_dispatch(&self) -> Result<()> {
        self.router.check_can_route()
    }
}

impl Default for AdapterSet {
    fn default() -> Self {
        Self { router: AdapterRouter::from_targets(Vec::new(), DispatchMode::Classifier) }
    }
}

impl fmt::Debug for AdapterSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AdapterSet").field("names", &self.names()).finish_non_exhaustive()
    }
}

/// Returns the error for the adapter in `folder`, whose `name` already means something else.
pub(crate) fn name_taken_error(name: &str, folder: &Path) -> Error {
    Error::input(folder.display(), format!("the name `{name}` is taken"), "give the adapter another")
}
