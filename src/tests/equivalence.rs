//! Every fast path against a slow, obvious one.

use burn_flex::Flex;
use burn_ndarray::NdArray;
use rand::RngExt;

use super::*;
use crate::adapter::ActiveAdapters;
use crate::backend::tests::assert_close;
use crate::backend::{PAGE_SIZE, SamplingParams, to_host};
use crate::config::ReinforceConfig;
use crate::generate::{ChoiceTrie, DecodeConfig, SchedulerConfig, SchedulingPolicy, log_probs};
use crate::method::StepBatch;
use crate::model::{Batch, BlockTable, PageAllocator};

pub const LARGE_LIMITS: SchedulerConfig = SchedulerConfig {
    max_batch_tokens: 1024,
    max_sequences: 256,
    max_kv_slots: 1 << 20,
    policy: SchedulingPolicy::FirstComeFirstServed,
};
pub const TINY_LIMITS: SchedulerConfig =
    SchedulerConfig { max_batch_tokens: 7, max_sequences: 3, max_kv_slots: 200, ..LARGE_LIMITS };
/// All sequences start at once in a KV cache of five pages, so they preempt each other.
const PREEMPTING_LIMITS: SchedulerConfig =
    SchedulerConfig { max_batch_tokens: 24, max_kv_slots: 80, policy: SchedulingPolicy::ShortestFirst, ..LARGE_LIMITS };

pub fn sampling_at(temperature: f32) -> DecodeConfig {
    DecodeConfig { sampling: SamplingParams { temperature, ..SamplingParams::default() }, ..DecodeConfig::default() }
}

/// Generates with no KV cache, no shared prefix and no other sequence in the batch.
fn generate_naively<B: TransformerOps>(fixture: &Fixture<B>, prompt: &KeyedPrompt, config: &DecodeConfig) -> Vec<u32> {
    let decoder = &fixture.model.decoder;
    let active = fixture.active_svf();
    let mut tokens = prompt.tokens.clone();
    let mut rng = stream(0, "test", &[prompt.key]);
    for _ in 0..prompt.max_new_tokens() {
        let batch = Batch::with_shared_prefixes(decoder.config.cache_spec(), [&tokens[..]], usize::MAX).batch;
        let hidden = decoder.forward(&batch, &[tokens.len() as u32 - 1], &active);
        let logits = to_host(decoder.lm_head(None, &active).logits(hidden));
        let token = config.sampling.sample(&logits, config.sampling.draw(&mut rng)).unwrap() as u32;
        tokens.push(token);
        if decoder.config.eos_token_ids.contains(&token) {
            break;
        }
    }
    tokens.split_off(prompt.tokens.len())
}

fn check_generation<B: TransformerOps>(name: &str, precision: Precision) {
    let fixture = Fixture::<B>::new(name, precision);
    let prompts = fixture.prompts();
    let config = sampling_at(1.0);
    let expected: Vec<_> = prompts.iter().map(|prompt| generate_naively(&fixture, prompt, &config)).collect();
    let one_at_a_time = SchedulerConfig { max_batch_tokens: 1, max_sequences: 1, max_kv_slots: 1, ..LARGE_LIMITS };
    for limits in [LARGE_LIMITS, TINY_LIMITS, PREEMPTING_LIMITS, one_at_a_time] {
        assert_eq!(fixture.complete(&prompts, &config, limits), expected, "{name} {limits:?}");
    }
}

#[test]
fn cached_batched_generation_equals_naive_generation() {
    for name in all_models() {
        check_generation::<Flex>(name, Precision::F32);
        check_generation::<Flex>(name, Precision::Bf16);
        check_generation::<Flex>(name, Precision::Int8);
    }
    check_generation::<Flex>("qwen2", Precision::Int4);
    check_generation::<Flex>("mixtral", Precision::Int4);
    check_generation::<NdArray>("qwen2", Precision::F32);
    check_generation::<NdArray>("qwen3.5", Precision::F32);
}

/// Prompts branch off from each other at random places, under random limits.
#[test]
fn forgetful_caches_change_no_reply_however_prompts_overlap() {
    for name in ["mistral", "gemma3", "phi3", "lfm2", "qwen3.5"] {
        let fixture = Fixture::<Flex>::new(name, Precision::F32);
        let mut rng = stream(0, name, &[]);
        let mut prompts = vec![KeyedPrompt { key: 0, tokens: fixture.ids("tokens") }];
        for key in 1..20 {
            let other = &prompts[rng.random_range(0..prompts.len())].tokens;
            let mut tokens = other[..rng.random_range(1..=other.len())].to_vec();
            let num_own = [0, 1, 30][key as usize % 3];
            tokens.extend((0..num_own).map(|_| rng.random_range(6..300_u32)));
            prompts.push(KeyedPrompt { key, tokens });
        }
        let config = sampling_at(1.0);
        let expected: Vec<_> = prompts.iter().map(|prompt| generate_naively(&fixture, prompt, &config)).collect();
        for policy in [SchedulingPolicy::FirstComeFirstServed, SchedulingPolicy::ShortestFirst].repeat(6) {
            let limits = SchedulerConfig {
                max_batch_tokens: rng.random_range(12..150),
                max_sequences: rng.random_range(1..12),
                max_kv_slots: rng.random_range(60..600),
                policy,
            };
            assert_eq!(fixture.complete(&prompts, &config, limits), expected, "{name} {limits:?}");
        }
    }
}

#[test]
fn a_sliding_window_frees_the_pages_that_it_has_passed() {
    let decoder = &Fixture::<Flex>::new("gemma3", Precision::F32).model.decoder;
    let mut kv_cache = decoder.new_kv_cache();
    let mut allocator = PageAllocator::default();
    let mut block_table = BlockTable::default();
    for _ in 0..40 {
        let mut batch = Batch::default();
        batch.push(&mut allocator, &mut block_table, &[7; PAGE_SIZE]);
        batch.keep(decoder.config.cache_spec(), [&block_table].into_iter());
        decoder.forward_cached(&batch, &[0], &ActiveAdapters::default(), &mut kv_cache);
    }
    assert_eq!(allocator.num_used_pages(), 40);
    assert_eq!(kv_cache.num_window_pages(), 2);
}

#[test]
fn a_score_has_the_same_bits_alone_and_in_a_batch() {
    for name in all_models() {
        let fixture = Fixture::<Flex>::new(name, Precision::Bf16);
        let active = fixture.active_svf();
        let score = |sequences: &[Vec<u32>]| log_probs(&fixture.model.decoder, &active, sequences, &()).unwrap();
        let sequences: Vec<_> = fixture.prompts().into_iter().map(|prompt| prompt.tokens).collect();
        assert_eq!(score(&sequences), sequences.chunks(1).flat_map(score).collect::<Vec<_>>(), "{name}");
    }
}

#[test]
fn zero_logits_are_the_base_model_to_the_bit() {
    let fixture = Fixture::<Flex>::new("llama", Precision::Bf16);
    let score = |active| log_probs(&fixture.model.decoder, &active, &[fixture.ids("tokens")], &()).unwrap();
    assert_eq!(score(activate(&fixture.svf, &vec![0.0; fixture.logits.len()])), score(ActiveAdapters::default()));
}

#[test]
fn accumulated_gradients_equal_whole_ones_with_both_kinds_of_kernel() {
    let cpu = Fixture::<Flex>::new("qwen3", Precision::F32);
    let ndarray = Fixture::<NdArray>::new("qwen3", Precision::F32);
    let replies = cpu.complete(&cpu.prompts(), &sampling_at(1.0), LARGE_LIMITS);
    let whole = cpu.reinforce(&replies, usize::MAX);
    for other in [cpu.reinforce(&replies, 1), cpu.reinforce(&replies, 70), ndarray.reinforce(&replies, usize::MAX)] {
        assert_close(&other.gradient, &whole.gradient, 2e-5, "gradient");
        assert!((other.metric("loss") - whole.metric("loss")).abs() < 1e-4);
        assert!((other.metric("kl") / whole.metric("kl") - 1.0).abs() < 1e-4);
    }
}

#[test]
fn choices_are_trained_under_the_distribution_that_draws_them() {
    const NUM_DRAWS: u64 = 4000;
    let fixture = Fixture::<Flex>::new("llama", Precision::F32);
    let model = &fixture.model;
    let prompt = fixture.ids("chat");
    let labels = ["card", "card lost", "cart", "zebra"].map(str::to_owned);
    let trie =
        ChoiceTrie::new(&labels, Some(""), &model.tokenizer, &model.decoder.config.eos_token_ids, "test").unwrap();
    let config = DecodeConfig { choices: Some(trie), ..sampling_at(2.0) };
    let trie = config.choices.as_ref().unwrap();
    let prompts: Vec<_> = (0..NUM_DRAWS).map(|key| KeyedPrompt { key, tokens: prompt.clone() }).collect();
    let replies = fixture.complete(&prompts, &config, LARGE_LIMITS);

    let mut total = 0.0;
    for label in &labels {
        let reply = trie.reply(label).unwrap();
        assert_eq!(model.tokenizer.decode_from_start(reply), format!("{label}<|end|>"));
        let batch = StepBatch::per_item(vec![episode(&prompt, reply, 1.0, Some(trie))]);
        let options = PassOptions { labels: Some(trie), ..PassOptions::with_micro_batch_tokens(99) };
        let trained =
            fixture.differentiate_svf(ReinforceConfig { temperature: 2.0, ..reinforce_config() }, batch, options);
        let probability = (-trained.metric("loss")).exp();
        let frequency = replies.iter().filter(|drawn| *drawn == reply).count() as f64 / NUM_DRAWS as f64;
        let standard_error = (probability * (1.0 - probability) / NUM_DRAWS as f64).sqrt();
        assert!((frequency - probability).abs() < 4.0 * standard_error, "{label}");
        total += probability;
    }
    assert!((total - 1.0).abs() < 1e-5);
}
