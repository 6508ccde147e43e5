//! OpenAI's HTTP interface, over one model and many adapters.

mod answer;
mod connections;
mod counter;
mod engine;
mod prefix_cache;
mod refusal;
pub mod request;
mod routes;

use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

pub use counter::{AUTO, BASE};
use counter::{Counter, adapters};
use engine::Engine;
use prefix_cache::CACHED_SEQUENCES;
use tokio::sync::{Semaphore, oneshot};

use crate::api::Model;
use crate::backend::on_thread_pool;
use crate::config::Precision;
use crate::task::dispatch::AdapterRouter;
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

/// How long a server that is stopping, and has nothing left to compute, waits for its clients to take their replies.
const LINGER: Duration = Duration::from_secs(30);

pub struct Settings {
    pub source: String,
    pub precision: Precision,
    pub address: SocketAddr,
    pub api_key: Option<String>,
    /// Whether an adapter gets the prompt and the labels of its training.
    pub as_trained: bool,
    /// In one reply.
    pub max_tokens: usize,
    /// Replies that are waiting or under way.
    pub max_queue: usize,
}

/// Until the monitor says stop, and the requests under way have been answered.
pub fn serve(settings: Settings, experts: AdapterRouter, monitor: &dyn Monitor) -> Result<()> {
    if !settings.address.ip().to_canonical().is_loopback() && settings.api_key.is_none() {
        let problem = "other machines can reach this address, so the server needs a key";
        return Err(Error::input("--host", problem, "set TEMPER_API_KEY to a secret, or leave out --host"));
    }
    let unavailable = |cause: std::io::Error| {
        Error::failure(
            settings.address,
            format!("the server cannot listen here: {cause}"),
            "choose another --port or --host",
        )
    };
    let listener = TcpListener::bind(settings.address).map_err(unavailable)?;
    let address = listener.set_nonblocking(true).and_then(|()| listener.local_addr()).map_err(unavailable)?;
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.max_blocking_threads(2).enable_all().build().map_err(unavailable)?;
    let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) }).map_err(unavailable)?;

    let model = Model::load(&settings.source, settings.precision, monitor)?;
    model.0.tokenizer.warn_if_plain(monitor);
    let longest = model.0.decoder.config.max_position_embeddings.min(2 * settings.max_tokens);
    model.check_memory(&experts.adapters(), |estimate| {
        let estimate = estimate.attributed_to("--max-tokens and --max-queue".into(), "lower them");
        estimate.with_generation((settings.max_queue + CACHED_SEQUENCES) as f64, longest)
    })?;
    let question = match experts.targets.is_empty() {
        true => {
            Err(Error::input(AUTO, "there are no experts to pick from", "start the server with --adapter or --experts"))
        }
        false => experts.check_targets().and_then(|()| experts.routing_prompt(&model.0)),
    };
    let tokenizers =
        adapters(&experts).into_iter().map(|adapter| Arc::new(model.0.tokenizer.for_adapter(adapter))).collect();
    let ((jobs, queue), places) = (mpsc::channel(), Arc::new(Semaphore::new(settings.max_queue)));
    let counter = Arc::new(Counter { model, experts, question, settings, tokenizers, jobs, places });

    on_thread_pool(|| {
        let engine = Engine::new(&counter.model.0, &adapters(&counter.experts), monitor)?;
        let router = routes::router(Arc::clone(&counter));
        let (stop, stopped) = oneshot::channel();
        let http = std::thread::spawn(move || runtime.block_on(connections::accept(listener, router, stopped)));
        monitor.note(&format!("Serving {} at http://{address}/v1", counter.names().join(", ")));
        let (mut stop, mut last_busy) = (Some(stop), Instant::now());
        engine.run(queue, |is_idle| {
            if !is_idle || stop.is_some() {
                last_busy = Instant::now();
            }
            if let Some(stop) = stop.take_if(|_| monitor.should_stop()) {
                monitor.note("Stopping once the replies under way are complete; another signal stops at once");
                let _ = stop.send(());
            }
            !http.is_finished() && last_busy.elapsed() < LINGER
        });
        Ok(())
    })
}
