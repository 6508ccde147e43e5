//! OpenAI's HTTP interface, over one model and many adapters.

mod answer;
mod connections;
mod counter;
mod engine;
pub mod order;
mod refusal;
mod routes;

use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, mpsc};

pub use counter::{AUTO, BASE};
use counter::{Counter, adapters};
use engine::Engine;
use tokio::sync::Semaphore;

use crate::api::Model;
use crate::backend::in_pool;
use crate::config::Precision;
use crate::error::{Error, Result};
use crate::monitor::Monitor;
use crate::task::dispatch::Experts;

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

/// Until the monitor says stop.
pub fn serve(settings: Settings, experts: Experts, monitor: &dyn Monitor) -> Result<()> {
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
    if !address.ip().is_loopback() && settings.api_key.is_none() {
        monitor.warning("anyone who can reach this address may use the model; set TEMPER_API_KEY");
    }

    let model = Model::load(&settings.source, settings.precision, monitor)?;
    model.0.tokenizer.warn_if_plain(monitor);
    let longest = model.0.decoder.architecture.context.min(2 * settings.max_tokens);
    model.check_memory(&experts.adapters(), |estimate| estimate.generating(settings.max_queue as f64, longest))?;
    let question = match experts.all.is_empty() {
        true => {
            Err(Error::input(AUTO, "there are no experts to pick from", "start the server with --adapter or --experts"))
        }
        false => experts.check().and_then(|()| experts.question(&model.0)),
    };
    let tokenizers =
        adapters(&experts).into_iter().map(|adapter| Arc::new(model.0.tokenizer.for_adapter(adapter))).collect();
    let ((jobs, queue), places) = (mpsc::channel(), Arc::new(Semaphore::new(settings.max_queue)));
    let counter = Arc::new(Counter { model, experts, question, settings, tokenizers, jobs, places });

    in_pool(|| {
        let engine = Engine::new(&counter.model.0, &adapters(&counter.experts), monitor)?;
        let router = routes::router(Arc::clone(&counter));
        std::thread::spawn(move || runtime.block_on(connections::accept(listener, router)));
        monitor.note(&format!("Serving {} at http://{address}/v1", counter.names().join(", ")));
        engine.run(queue, monitor);
        Ok(())
    })
}
