//! Scoring and selecting the experts of a mixture-of-experts model, as ESFT (Wang et al., 2024) does before it trains
//! them.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use crate::adapter::esft::ExpertSelection;
use crate::backend::{DefaultBackend, on_thread_pool, open_device};
use crate::config::{Config, ExpertScore};
use crate::routing::ExpertScores;
use crate::train::expert_selection;
use crate::util::error::{Error, Result};
use crate::util::files::check_output_dir_is_empty;
use crate::util::monitor::Monitor;

/// How much a task uses each expert of a mixture-of-experts model. [`score_experts`] measures it.
#[derive(Debug, Clone)]
pub struct RoutingScores(Arc<ExpertScores>);

/// The experts that a task uses most, with the scores that they were selected by.
///
/// It displays as, for example, "7 experts in 2 layers, 3 to 4 in each".
#[derive(Debug, Clone)]
pub struct SelectedExperts {
    scores: RoutingScores,
    selected_by: ExpertScore,
    selection: ExpertSelection,
}

/// Counts where the model's routers send the tokens of the training rows, and selects experts as a run of `config`
/// would.
///
/// The keys `adapter.score`, `adapter.threshold` and `adapter.score_tokens` count if the config has its experts
/// selected by their scores. For any other config they are at their defaults.
///
/// ```no_run
/// use temper::Config;
///
/// let selected = temper::score_experts(&Config::load("configs/esft.toml", &[])?, &())?;
/// for (layer, experts) in selected.experts() {
///     println!("layer {layer}: {experts:?}");
/// }
/// selected.save("scored")?;
/// # Ok::<(), temper::Error>(())
/// ```
pub fn score_experts(config: &Config, monitor: &dyn Monitor) -> Result<SelectedExperts> {
    let device = open_device::<DefaultBackend>()?;
    let (scores, selection) = on_thread_pool(|| expert_selection::score::<DefaultBackend>(config, &device, monitor))?;
    let scores = RoutingScores(Arc::new(scores));
    Ok(SelectedExperts { scores, selected_by: config.settings.adapter.score, selection })
}

impl RoutingScores {
    /// Reads the scores that [`SelectedExperts::save`] wrote, or ESFT's `summary.json`. `path` is the file or its
    /// folder.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self(Arc::new(ExpertScores::read(path.as_ref())?)))
    }

    /// Computes the scores from the routing logs that the ESFT code wrote to `folder`, for a model that sends each
    /// token to `top_k` of the `num_experts` in a layer.
    pub fn from_logs(folder: impl AsRef<Path>, num_experts: usize, top_k: usize) -> Result<Self> {
        let folder = folder.as_ref();
        if num_experts == 0 || top_k == 0 {
            return Err(Error::input(folder.display(), "`num_experts` or `top_k` is 0", "make both at least 1"));
        }
        Ok(Self(Arc::new(ExpertScores::from_logs(folder, num_experts, top_k)?)))
    }

    /// Returns the number of tokens that were routed. ESFT's own files do not record it.
    pub fn num_tokens(&self) -> Option<usize> {
        self.0.tokens
    }

    /// Returns the scores of this `kind`, by the index of the layer and then by the id of the expert.
    pub fn by_layer(&self, kind: ExpertScore) -> &BTreeMap<usize, BTreeMap<usize, f64>> {
        self.0.table(kind)
    }

    /// Selects in each layer the fewest of the best experts whose scores add up to `threshold`, or else all of them.
    ///
    /// Without a threshold it uses that of the ESFT paper: 0.2 by [`ExpertScore::Token`], and 0.1 by
    /// [`ExpertScore::Gate`].
    ///
    /// ```no_run
    /// use temper::{ExpertScore, RoutingScores};
    ///
    /// let selected = RoutingScores::load("scored")?.select(ExpertScore::Gate, Some(0.25))?;
    /// println!("Selected {selected}.");
    /// selected.save("wider")?;
    /// # Ok::<(), temper::Error>(())
    /// ```
    pub fn select(&self, by: ExpertScore, threshold: Option<f64>) -> Result<SelectedExperts> {
        let threshold = threshold.unwrap_or(by.default_threshold());
        if !threshold.is_finite() || threshold <= 0.0 {
            return Err(Error::input("the threshold", "the value is out of range", "make it a number above 0"));
        }
        Ok(SelectedExperts { scores: self.clone(), selected_by: by, selection: self.0.select(by, threshold) })
    }
}

impl SelectedExperts {
    /// Returns the ids of the selected experts, best first, by the index of their layer.
    pub fn experts(&self) -> &BTreeMap<usize, Vec<usize>> {
        &self.selection.experts
    }

    /// Returns the scores of all experts, from which another selection can be made.
    pub fn scores(&self) -> &RoutingScores {
        &self.scores
    }

    /// Writes the selection, the scores and a heat map of them to `out`, a new or empty folder. A config's
    /// `adapter.selection` can then name that folder.
    pub fn save(&self, out: impl AsRef<Path>) -> Result<()> {
        let out = out.as_ref();
        check_output_dir_is_empty(out)?;
        self.scores.0.save(out, self.selected_by, &self.selection)
    }
}

impl fmt::Display for SelectedExperts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.selection.describe())
    }
}
