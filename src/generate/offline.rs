//! Generation for a list of requests that is known beforehand, as in evaluation and training.

use super::decode_config::DecodeConfig;
use super::reply::{Completion, Reply};
use super::request::{Request, RequestHandle};
use super::scheduler::Scheduler;
use super::scheduler_config::SchedulerConfig;
use crate::adapter::{ActiveAdapters, InferenceWork};
use crate::backend::TransformerOps;
use crate::data::Tokenizer;
use crate::model::Decoder;
use crate::util::error::Result;
use crate::util::monitor::{Monitor, Stage, check_stop};

/// Returns one reply for each request, in order. The data-parallel ranks divide the requests among them.
pub fn generate<B: TransformerOps>(
    decoder: &Decoder<B>,
    tokenizer: &Tokenizer,
    adapters: &ActiveAdapters<B>,
    decode_config: &DecodeConfig,
    requests: &[Request],
    monitor: &dyn Monitor,
) -> Result<Vec<Reply>> {
    let should_stop = |reply: &[u32]| decode_config.should_stop(tokenizer, reply);
    let scheduler_config = SchedulerConfig::for_decoder(decoder);
    let completions = decoder.map_data_parallel(adapters, requests, |shard| {
        generate_tokens(decoder, adapters, decode_config, &should_stop, scheduler_config, shard, monitor)
    })?;
    let decode = |completion| decode_config.decode_reply(tokenizer, &decoder.config.eos_token_ids, completion);
    Ok(completions.into_iter().map(decode).collect())
}

/// Returns one completion for each request, in order, all generated on this rank. `should_stop` says whether a reply
/// has just reached a stop string.
pub fn generate_tokens<B: TransformerOps>(
    decoder: &Decoder<B>,
    adapters: &ActiveAdapters<B>,
    decode_config: &DecodeConfig,
    should_stop: &(dyn Fn(&[u32]) -> bool + Sync),
    scheduler_config: SchedulerConfig,
    requests: &[Request],
    monitor: &dyn Monitor,
) -> Result<Vec<Completion>> {
    let choices = decode_config.choices.as_ref();
    let work = inference_work(requests, choices.is_some());
    let adapters = adapters.for_inference(work, decoder.weight_dtype, decoder.device_profile());
    let mut scheduler = Scheduler::new(decoder, adapters, choices, decode_config.beta, scheduler_config);
    let mut unqueued = requests.iter().enumerate();
    let mut completions = vec![None; requests.len()];
    let mut num_done = 0;

    monitor.progress(Stage::Generate, 0, requests.len() as u64);
    while num_done < requests.len() {
        check_stop(monitor)?;
        // A queued request holds a copy of its prompt, so no more are queued than one step can admit.
        let room = scheduler_config.max_sequences.saturating_sub(scheduler.load().num_waiting);
        for (index, request) in unqueued.by_ref().take(room) {
            scheduler.push(request.clone(), OfflineHandle { index, decode_config, should_stop });
        }
        for (handle, completion) in scheduler.step(usize::MAX).finished {
            completions[handle.index] = Some(completion?);
            num_done += 1;
        }
        monitor.progress(Stage::Generate, num_done as u64, requests.len() as u64);
    }
    Ok(completions.into_iter().flatten().collect())
}

/// Returns the work that `requests` may come to. A choice is counted as one token.
fn inference_work(requests: &[Request], is_choice: bool) -> InferenceWork {
    let mut work = InferenceWork { num_tokens: 0, num_passes: 0 };
    for request in requests {
        let new_tokens = if is_choice { 1 } else { request.max_new_tokens };
        work.num_tokens = work.num_tokens.saturating_add(request.prompt.len()).saturating_add(new_tokens);
        work.num_passes = work.num_passes.max(new_tokens);
    }
    work
}

/// The handle of one request of a list.
struct OfflineHandle<'a> {
    index: usize,
    decode_config: &'a DecodeConfig,
    should_stop: &'a (dyn Fn(&[u32]) -> bool + Sync),
}

/// One caller made all the requests, so each may reuse any prefix.
impl RequestHandle for OfflineHandle<'_> {
    type Owner = ();

    const CACHED_SEQUENCES: usize = 1;

    fn owner(&self, _: Option<&Completion>) {}

    fn max_reusable_tokens(&self, (): &()) -> usize {
        usize::MAX
    }

    fn decode_config(&self) -> &DecodeConfig {
        self.decode_config
    }

    fn should_stop(&self, reply: &[u32]) -> bool {
        (self.should_stop)(reply)
    }

    fn location(&self) -> String {
        format!("prompt {}", self.index + 1)
    }
}
