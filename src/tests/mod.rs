//! Tests of whole models that need more than the public interface, on the tiny checkpoints in `models/`.

mod fuzz;
mod gpu;
mod gradients;
mod ilql;
mod layers;
mod parity;
mod spaces;
mod twins;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use safetensors::{Dtype, SafeTensors};
use tempfile::TempDir;

use crate::adapter::{Form, Site, Space};
use crate::backend::Kernels;
use crate::config::{MethodSettings, Precision};
use crate::generate::{Choices, Limits, Request, Rules, complete};
use crate::pretrained::{ModelFiles, Pretrained};
use crate::random::stream;
use crate::train::objective::{Episode, Objective, Totals};

const MODELS: [&str; 7] = ["llama", "llama-bias", "mistral", "qwen2", "qwen3", "gpt2", "gpt-neox"];
const SPARSE: [&str; 7] =
    ["granitemoe", "olmoe", "qwen2-moe", "qwen3-moe", "mixtral", "deepseek-v2", "deepseek-v2-lite"];

/// A tiny model with a random expert on all its matrices, and what `transformers` computed from both.
struct Fixture<B: Kernels> {
    model: Pretrained<B>,
    sites: Vec<Site>,
    svf: Space<B>,
    logits: Vec<f32>,
    expected: HashMap<String, Vec<f32>>,
    _cache: TempDir,
}

fn folder(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("models").join(name)
}

impl<B: Kernels> Fixture<B> {
    fn new(name: &str, precision: Precision) -> Self {
        let mut files = ModelFiles::open(folder(name).to_str().unwrap(), None, &()).unwrap();
        let (weights, storage) = files.weights(precision, &()).unwrap();
        let (mut model, cache) =
            (files.load::<B>(weights, storage, Default::default(), &()).unwrap(), TempDir::new().unwrap());
        model.factors.cache_in(cache.path());

        let bytes = std::fs::read(folder(name).join("expected.safetensors")).unwrap();
        let tensors =
            SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(|(name, view)| match view.dtype() {
                Dtype::I32 => (
                    name,
                    bytemuck::pod_collect_to_vec::<_, i32>(view.data()).into_iter().map(|id| id as f32).collect(),
                ),
                _ => (name, bytemuck::pod_collect_to_vec(view.data())),
            });
        let sites: Vec<Site> = model.decoder.architecture.sites().collect();
        let svf = model.space(sites.clone(), Form::Svf(model.factors.svf(&sites, &()).unwrap()));
        let fixture = Self { model, sites, svf, logits: Vec::new(), expected: tensors.collect(), _cache: cache };
        Self { logits: fixture.by_site("z"), ..fixture }
    }

    fn by_site(&self, prefix: &str) -> Vec<f32> {
        self.sites.iter().flat_map(|site| self.expected[&format!("{prefix}.{}", site.name)].clone()).collect()
    }

    fn ids(&self, name: &str) -> Vec<u32> {
        self.expected[name].iter().map(|&id| id as u32).collect()
    }

    /// Under the expert. Each prompt comes with the number that keys its draws.
    fn complete(&self, prompts: &[(u64, Vec<u32>)], rules: &Rules, limits: Limits) -> Vec<Vec<u32>> {
        let requests = prompts.iter().map(|(key, prompt)| Request {
            prompt,
            max_new_tokens: 3 + *key as usize % 17,
            stream: stream(0, "test", &[*key]),
            member: 0,
        });
        let overlay = self.svf.overlay(&self.logits);
        let completions =
            complete(&self.model.decoder, &overlay, rules, &|_| false, limits, &Vec::from_iter(requests), &());
        completions.unwrap().into_iter().map(|completion| completion.token_ids).collect()
    }

    /// Prompts that share a long prefix, repeat each other, and are prefixes of each other.
    fn prompts(&self) -> Vec<(u64, Vec<u32>)> {
        let tokens = self.ids("tokens");
        let parts = [(40, 0), (19, 7), (19, 7), (19, 0), (1, 0), (0, 5), (33, 2), (19, 7), (16, 0), (17, 9)];
        (0..).step_by(5).zip(parts.map(|(head, tail)| [&tokens[..head], &tokens[40 - tail..]].concat())).collect()
    }

    /// The REINFORCE loss of sampled replies with a divergence penalty, in passes of `budget` tokens.
    fn reinforce(&self, replies: &[Vec<u32>], budget: usize) -> (Totals, Vec<f32>) {
        let prompts = self.prompts();
        let episodes = prompts
            .iter()
            .zip(replies)
            .map(|((key, prompt), reply)| Episode::new(prompt, reply, *key as f64 / 20.0 - 1.0, None));
        let method = MethodSettings { kl: 0.1, ..MethodSettings::default() };
        self.differentiate(&method, replies.len(), None, &episodes.collect::<Vec<_>>(), budget)
    }

    /// The loss under the expert, and its gradient.
    fn differentiate(
        &self,
        method: &MethodSettings,
        count: usize,
        choices: Option<&Choices>,
        episodes: &[Episode],
        budget: usize,
    ) -> (Totals, Vec<f32>) {
        let (decoder, overlay) = (&self.model.decoder, self.svf.trainable(&self.logits, None));
        let objective = Objective { decoder, overlay: &overlay, method, count, choices, recompute: false };
        (objective.differentiate(episodes, budget, &()).unwrap(), self.svf.gradient(&self.logits, overlay))
    }
}

/// Each value as a share of the largest expected one, so that small gradients are compared as strictly as large ones.
#[track_caller]
pub fn assert_close_in_scale(found: &[f32], expected: &[f32], tolerance: f32, what: &str) {
    let scale = expected.iter().fold(0.0, |largest: f32, value| largest.max(value.abs()));
    assert!(scale > 0.0, "{what} is all zeros");
    let [found, expected] =
        [found, expected].map(|values| values.iter().map(|value| value / scale).collect::<Vec<_>>());
    crate::backend::tests::assert_close(&found, &expected, tolerance, what);
}
