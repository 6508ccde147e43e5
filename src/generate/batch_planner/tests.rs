//! The planner with a stand-in for the model, which always samples the same token.

use super::*;
use crate::backend::Sampled;
use crate::generate::DecodeConfig;
use crate::generate::constraint::LogitColumns;
use crate::generate::sequence::tests::TestHandle;
use crate::util::random::stream;

const PREFILL_BUDGET: usize = 64;
const SLIDING: CacheSpec =
    CacheSpec { sliding_window: Some(20), has_recurrent_state: false, long_rope_threshold: None };
const RECURRENT: CacheSpec = CacheSpec { sliding_window: None, has_recurrent_state: true, ..SLIDING };

struct Simulation {
    planner: BatchPlanner<TestHandle>,
    num_computed_tokens: usize,
    num_preempted: usize,
}

impl Simulation {
    fn new(max_kv_slots: usize) -> Self {
        Self::for_model(CacheSpec::default(), max_kv_slots)
    }

    fn for_model(spec: CacheSpec, max_kv_slots: usize) -> Self {
        let policy = SchedulingPolicy::ShortestFirst;
        let config = SchedulerConfig { max_batch_tokens: 1024, max_sequences: 256, max_kv_slots, policy };
        Self { planner: BatchPlanner::new(config, spec), num_computed_tokens: 0, num_preempted: 0 }
    }

    /// Adds a request whose prompt repeats one token.
    fn push(&mut self, token: u32, prompt_len: usize, max_new_tokens: usize) {
        self.push_prompt(&vec![token; prompt_len], max_new_tokens);
    }

    fn push_prompt(&mut self, prompt: &[u32], max_new_tokens: usize) {
        let request = Request { prompt, max_new_tokens, rng: stream(0, "test", &[]), adapter_id: 0 };
        self.planner.push(request, TestHandle(DecodeConfig::default()));
    }

    /// Takes a step, and returns the first prompt token of each sequence that it finished.
    fn step(&mut self) -> Vec<u32> {
        let planned = self.planner.plan(PREFILL_BUDGET);
        assert!(planned.batch.len() > 0 && planned.num_prefill_tokens <= PREFILL_BUDGET);
        assert!(self.planner.load().num_used_slots <= self.planner.config.max_kv_slots);
        self.num_computed_tokens += planned.batch.len();
        self.num_preempted += planned.num_preempted;

        let mut finished = Vec::new();
        for mut sequence in std::mem::take(&mut self.planner.running) {
            // Each sequence samples a token of its own, as it would at a temperature.
            let sampled = Some(Sampled { column: 1000 + sequence.arrival as u32, log_prob: 0.0 });
            let columns = LogitColumns::Vocabulary { vocab_size: 1 << 20 };
            if sequence.logits_row.is_some() && sequence.append(sampled, None, columns, &[]).unwrap().is_some() {
                finished.push(sequence.tokens[0]);
                self.planner.finish(sequence, None);
            } else {
                self.planner.running.push(sequence);
            }
        }
        finished
    }

    /// Returns the number of steps that a new request for four tokens takes.
    fn steps_for_a_short_request(&mut self) -> usize {
        self.push(7, 30, 4);
        (1..).find(|_| self.step().contains(&7)).unwrap()
    }

    fn run_to_the_end(&mut self) {
        while !self.planner.running.is_empty() || !self.planner.waiting.is_empty() {
            self.step();
        }
    }
}

#[test]
fn a_short_request_passes_a_long_prompt_and_many_clients() {
    let mut long_prompt = Simulation::new(1 << 20);
    long_prompt.push(1, 6000, 16);
    long_prompt.step();
    assert_eq!(long_prompt.steps_for_a_short_request(), 4);

    let mut many_clients = Simulation::new(1 << 20);
    for client in 0..32 {
        many_clients.push(100 + client, 30, 256);
    }
    assert_eq!(many_clients.steps_for_a_short_request(), 4);
}

#[test]
fn a_short_request_preempts_long_replies_that_fill_the_cache_and_little_is_computed_twice() {
    let mut simulation = Simulation::new(2048);
    for _ in 0..8 {
        simulation.push(1, 100, 1000);
    }
    while simulation.num_preempted == 0 {
        simulation.step();
    }
    assert_eq!(simulation.steps_for_a_short_request(), 4);

    simulation.run_to_the_end();
    let num_needed = 100 + 8 * 1000 + 34;
    assert!(simulation.num_computed_tokens < 2 * num_needed, "{}", simulation.num_computed_tokens);
}

#[test]
fn samples_of_a_long_prompt_compute_it_once() {
    for spec in [CacheSpec::default(), SLIDING, RECURRENT] {
        let mut simulation = Simulation::for_model(spec, 1 << 20);
        for _ in 0..8 {
            simulation.push(1, 1000, 2);
        }
        simulation.run_to_the_end();
        assert_eq!(simulation.num_computed_tokens, 1000 + 8, "{spec:?}");
    }
}

#[test]
fn a_system_prompt_that_a_model_has_forgotten_is_computed_once_more_and_then_kept() {
    for (spec, num_times) in [(CacheSpec::default(), 1), (SLIDING, 2), (RECURRENT, 2)] {
        let mut simulation = Simulation::for_model(spec, 1 << 20);
        for question in 10..16 {
            simulation.push_prompt(&[vec![1; 300], vec![question; 50]].concat(), 1);
            simulation.run_to_the_end();
        }
        assert_eq!(simulation.num_computed_tokens, num_times * 300 + 6 * 50, "{spec:?}");
    }
}

#[test]
fn a_flood_of_short_requests_does_not_starve_a_long_one() {
    let mut simulation = Simulation::new(1024);
    simulation.push(1, 800, 100);
    let has_finished = (0..200).any(|step| {
        simulation.push(100 + step, 60, 4);
        simulation.step().contains(&1)
    });
    assert!(has_finished);
}

#[test]
fn a_cancelled_sequence_frees_its_pages() {
    let mut simulation = Simulation::new(1024);
    simulation.push(1, 40, 100);
    simulation.step();
    assert_eq!(simulation.planner.load().num_used_slots, 48);
    simulation.planner.retain(|_, _| false);
    assert_eq!(simulation.planner.load().num_used_slots, 0);
}
