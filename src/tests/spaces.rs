//! Every kind of adapter: in a population and alone, and saved.

use burn_flex::Flex;
use burn_ndarray::NdArray;

use super::twins::{CRAMPED, ROOMY};
use super::*;
use crate::adapter::{Adapter, Blend, Callers, Lora, Overlay, Role};
use crate::backend::tests::{assert_close, noise};
use crate::data::Sample;
use crate::generate::{Completion, log_probs, scores_by_member};

const LORA: Lora = Lora { rank: 3, alpha: 0.6 };

/// Each space, with the length of its vectors.
pub fn spaces<B: Kernels>(fixture: &Fixture<B>) -> Vec<(Space<B>, usize)> {
    let (model, sites) = (&fixture.model, &fixture.sites);
    // The last expert leaves the first layer alone.
    let experts = [("a", &sites[..]), ("b", &sites[..]), ("c", &sites[sites.len() / 2..])].map(|(name, sites)| {
        (name.to_owned(), Adapter::new(&model.identity, None, sites, &noise(fixture.logits.len(), name)))
    });
    let mixes = |per_matrix, normalize| model.mixes(&experts, Blend { per_matrix, normalize }, &()).unwrap();
    vec![
        (model.space(sites.clone(), Form::Svf(model.factors.svf(sites, &()).unwrap())), fixture.logits.len()),
        (model.space(sites.clone(), Form::Lora(LORA)), LORA.initial(sites, 0).len()),
        (mixes(false, false), 3),
        (mixes(true, true), 3 * sites.len()),
    ]
}

pub fn episodes<B: Kernels>(fixture: &Fixture<B>) -> Vec<Episode> {
    fixture.prompts().iter().take(4).map(|(_, prompt)| Episode::new(prompt, &[9, 8, 7], 1.0, None)).collect()
}

/// Each member's replies to all prompts, and its likelihoods of fixed replies.
pub fn answers<B: Kernels>(
    fixture: &Fixture<B>,
    overlay: &Overlay<B>,
    members: u32,
    limits: Limits,
) -> (Vec<Completion>, Vec<f64>) {
    let (decoder, prompts) = (&fixture.model.decoder, fixture.prompts());
    let samples = Vec::from_iter(prompts.iter().take(4).map(|(_, prompt)| Sample::of_reply(prompt, &[9, 8, 7])));
    let requests = (0..members).flat_map(|member| {
        prompts.iter().map(move |(_, prompt)| Request {
            prompt,
            max_new_tokens: 5,
            stream: stream(0, "test", &[]),
            member,
        })
    });
    let rules = Rules { with_log_probs: true, ..Rules::default() };
    let all: Vec<_> = (0..members).flat_map(|member| samples.iter().map(move |sample| (member, sample))).collect();
    let scores = scores_by_member(decoder, overlay, &all, None, limits.rows, &()).unwrap();
    (
        complete(decoder, overlay, &rules, &|_| false, limits, &Vec::from_iter(requests), &()).unwrap(),
        scores.iter().map(|own| own.iter().map(|one| f64::from(one.log_prob)).sum()).collect(),
    )
}

/// The answers of three members of each space, together and then one after another.
pub fn together_and_alone<B: Kernels>(precision: Precision, limits: Limits) -> Vec<[(Vec<Completion>, Vec<f64>); 2]> {
    let fixtures = ["qwen3", "granitemoe"].map(|name| Fixture::<B>::new(name, precision));
    let all = fixtures.iter().flat_map(|fixture| spaces(fixture).into_iter().map(move |space| (fixture, space)));
    let both = all.map(|(fixture, (space, length))| {
        let members = ["x", "y", "z"].map(|name| noise(length, name));
        let alone = members.each_ref().map(|member| answers(fixture, &space.overlay(member), 1, ROOMY));
        assert!(alone[0] != alone[1] && alone[1] != alone[2]);
        let (replies, scores): (Vec<_>, Vec<_>) = alone.into_iter().unzip();
        let population = space.population(&members.each_ref().map(Vec::as_slice));
        [answers(fixture, &population, 3, limits), (replies.concat(), scores.concat())]
    });
    both.collect()
}

pub fn assert_populations_agree<B: Kernels>() {
    for [together, alone] in together_and_alone::<B>(Precision::F32, ROOMY) {
        assert!(
            together
                .0
                .iter()
                .zip(&alone.0)
                .all(|(a, b)| a.token_ids == b.token_ids && (a.log_prob - b.log_prob).abs() < 1e-3)
        );
        assert!(together.1.iter().zip(&alone.1).all(|(a, b)| (a - b).abs() < 1e-3));
    }
}

#[test]
fn a_candidate_scores_the_same_in_a_population_as_alone() {
    for (precision, limits) in
        [(Precision::F32, ROOMY), (Precision::Bf16, ROOMY), (Precision::Bf16, CRAMPED), (Precision::Int8, CRAMPED)]
    {
        for [together, alone] in together_and_alone::<Flex>(precision, limits) {
            assert_eq!(together, alone);
        }
    }
    assert_populations_agree::<NdArray>();
}

#[test]
fn a_replys_own_log_probability_is_its_likelihood() {
    let fixture = Fixture::<Flex>::new("llama", Precision::F32);
    let overlay = fixture.svf.overlay(&fixture.logits);
    for ((_, prompt), Completion { token_ids: reply, log_prob: own, .. }) in
        fixture.prompts().iter().zip(answers(&fixture, &overlay, 1, ROOMY).0)
    {
        let scored = log_probs(&fixture.model.decoder, &overlay, &[[&prompt[..], &reply].concat()], &()).unwrap();
        assert_close(&[own as f32], &[scored[0][prompt.len() - 1..].iter().sum()], 1e-5, "log-probability");
    }
}

#[test]
fn a_saved_adapter_is_its_candidate_and_zeros_are_the_base_model() {
    let fixture = Fixture::<Flex>::new("qwen3", Precision::Bf16);
    let answers = |overlay| answers(&fixture, &overlay, 1, ROOMY);
    for (space, length) in spaces(&fixture) {
        let (parameters, folder) = (noise(length, "x"), TempDir::new().unwrap());
        space.adapter(&fixture.model.identity, &parameters).save(folder.path()).unwrap();
        let loaded = fixture.model.overlay(Some(&Adapter::load(folder.path()).unwrap()), &()).unwrap();
        assert_eq!(answers(loaded), answers(space.overlay(&parameters)));
        assert_eq!(answers(space.overlay(&vec![0.0; length])), answers(Overlay::default()));
    }
}

#[test]
fn a_lora_is_the_product_of_its_factors() {
    use crate::backend::{Matrix, Part, Storage, from_host, to_host};
    let site = Site { name: "m".into(), layer: 0, role: Role::Mlp, outputs: 2, inputs: 3 };
    let space = Space::<Flex> {
        sites: vec![site.clone()],
        form: Form::Lora(Lora { rank: 2, alpha: 4.0 }),
        spread: None,
        critic: None,
        device: Default::default(),
    };
    let (a, b) = ([1.0, 0.0, 2.0, 0.0, 1.0, -1.0], [1.0, 2.0, 3.0, 4.0]);
    let weight = Flex::weight(Matrix::from_f32(vec![1.0; 6], 3), Storage::F32, &space.device);
    let (x, rows) = (from_host(vec![1.0, 2.0, 3.0], 3, &space.device), Callers { members: vec![0], keys: [0].into() });
    let (y, _) = space.overlay(&[&a[..], &b].concat()).linear(&site, &Part::frozen(weight), x, &rows);
    // A x = (7, -1), and B A x = (5, 17).
    assert_eq!(to_host(y), [6.0 + 2.0 * 5.0, 6.0 + 2.0 * 17.0]);
}
