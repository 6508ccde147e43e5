//! What `/metrics` tells Prometheus. Labels hold only the server's own words, and never a client's.

use std::sync::Arc;
use std::time::Instant;

use axum::http::StatusCode;
use prometheus::core::Collector;
use prometheus::{Gauge, Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, Opts, Registry, TextEncoder};

use crate::generate::{FinishReason, SchedulerLoad};

/// The upper bounds of the histograms' buckets, in seconds.
const BUCKETS: [f64; 13] = [0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0];

pub struct Metrics {
    registry: Registry,
    requests: IntCounterVec,
    replies: IntCounterVec,
    prompt_tokens: IntCounterVec,
    generation_tokens: IntCounterVec,
    time_to_first_token: Histogram,
    reply_duration: Histogram,
    replies_running: IntGauge,
    replies_waiting: IntGauge,
    kv_cache_usage: Gauge,
    pub preemptions: IntCounter,
}

impl Metrics {
    pub fn new() -> Self {
        let registry = Registry::new_custom(Some("temper".to_owned()), None).expect("a valid prefix");
        let counter = |name, help, labels| register(&registry, IntCounterVec::new(Opts::new(name, help), labels));
        let gauge = |name, help| register(&registry, IntGauge::new(name, help));
        let histogram = |name, help| {
            register(&registry, Histogram::with_opts(HistogramOpts::new(name, help).buckets(BUCKETS.to_vec())))
        };
        Self {
            requests: counter("requests_total", "Requests for completions, by HTTP status.", &["status"]),
            replies: counter("replies_total", "Replies that have ended.", &["model", "finish_reason"]),
            prompt_tokens: counter("prompt_tokens_total", "Tokens of prompts.", &["model"]),
            generation_tokens: counter("generation_tokens_total", "Tokens of replies.", &["model"]),
            time_to_first_token: histogram("time_to_first_token_seconds", "From a request to a reply's first token."),
            reply_duration: histogram("reply_duration_seconds", "From a request to a reply's last token."),
            replies_running: gauge("replies_running", "Replies that are being decoded."),
            replies_waiting: gauge("replies_waiting", "Replies that are queued, in prefill or preempted."),
            kv_cache_usage: register(&registry, Gauge::new("kv_cache_usage_ratio", "The used share of the KV cache.")),
            preemptions: register(&registry, IntCounter::new("preemptions_total", "Replies that lost cache pages.")),
            registry,
        }
    }

    /// Returns all metrics in Prometheus's text format.
    pub fn render(&self) -> String {
        TextEncoder::new().encode_to_string(&self.registry.gather()).expect("gathered metrics are valid")
    }

    pub fn count_request(&self, status: StatusCode) {
        self.requests.with_label_values(&[status.as_str()]).inc();
    }

    pub fn count_prompt_tokens(&self, model: &str, num_tokens: usize) {
        self.prompt_tokens.with_label_values(&[model]).inc_by(num_tokens as u64);
    }

    pub fn set_load(&self, load: SchedulerLoad, max_kv_slots: usize) {
        self.replies_running.set(load.num_decoding as i64);
        self.replies_waiting.set(load.num_waiting as i64);
        self.kv_cache_usage.set(load.num_used_slots as f64 / max_kv_slots.max(1) as f64);
    }
}

fn register<M: Collector + Clone + 'static>(registry: &Registry, metric: prometheus::Result<M>) -> M {
    let metric = metric.expect("a valid name");
    registry.register(Box::new(metric.clone())).expect("a name of its own");
    metric
}

/// Measures one reply. If it is dropped before it has finished, the reply counts as cancelled.
pub struct ReplyMetrics {
    metrics: Arc<Metrics>,
    model: String,
    requested_at: Instant,
    has_tokens: bool,
    finish_reason: &'static str,
}

impl ReplyMetrics {
    pub fn new(metrics: &Arc<Metrics>, model: &str, requested_at: Instant) -> Self {
        let metrics = Arc::clone(metrics);
        Self { metrics, model: model.to_owned(), requested_at, has_tokens: false, finish_reason: "cancelled" }
    }

    pub fn add_tokens(&mut self, num_tokens: usize) {
        if num_tokens == 0 {
            return;
        }
        if !self.has_tokens {
            self.has_tokens = true;
            self.metrics.time_to_first_token.observe(self.requested_at.elapsed().as_secs_f64());
        }
        self.metrics.generation_tokens.with_label_values(&[&self.model]).inc_by(num_tokens as u64);
    }

    /// Takes `None` for a reply that failed.
    pub fn finish(mut self, finish_reason: Option<FinishReason>) {
        self.metrics.reply_duration.observe(self.requested_at.elapsed().as_secs_f64());
        self.finish_reason = match finish_reason {
            Some(FinishReason::Stop) => "stop",
            Some(FinishReason::Length) => "length",
            None => "error",
        };
    }
}

impl Drop for ReplyMetrics {
    fn drop(&mut self) {
        self.metrics.replies.with_label_values(&[self.model.as_str(), self.finish_reason]).inc();
    }
}
