//! Starting and stopping the server.

use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};
use std::{fmt, io};

use axum::Router;
use tokio::sync::oneshot;

use super::catalog::{Catalog, check_names};
use super::engine::{Engine, EngineState};
use super::handler::RequestHandler;
use super::options::ServeOptions;
use super::prefix_cache::CACHED_SEQUENCES;
use super::{connections, routes};
use crate::api::{AdapterSet, Model};
use crate::backend::on_thread_pool;
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

/// How long a server that is stopping, and has nothing left to compute, waits for its clients to take their replies.
const LINGER: Duration = Duration::from_secs(30);

/// An HTTP server with OpenAI's interface, over one model and many adapters. It needs the Cargo feature `serve`.
///
/// A request's `model` is the name of an adapter, `base` for the model alone, or `auto` for dispatch. The server
/// installs no signal handler: it stops when its [`Monitor`] says so.
///
/// ```no_run
/// use std::path::Path;
/// use std::sync::atomic::{AtomicBool, Ordering};
/// use temper::{AdapterSet, DispatchMode, Monitor, ServeOptions, Server};
///
/// struct StopFlag(AtomicBool);
///
/// impl Monitor for StopFlag {
///     fn should_stop(&self) -> bool {
///         self.0.load(Ordering::Relaxed)
///     }
/// }
///
/// let adapters = AdapterSet::load_named(&[("support", Path::new("runs/support"))], DispatchMode::Classifier)?;
/// let server = Server::bind("HuggingFaceTB/SmolLM2-135M-Instruct", adapters, ServeOptions::default(), &())?;
/// println!("http://{}/v1", server.local_addr());
///
/// let stop = StopFlag(AtomicBool::new(false));
/// std::thread::scope(|scope| {
///     let serving = scope.spawn(|| server.run(&stop));
///     // Send requests, and then:
///     stop.0.store(true, Ordering::Relaxed);
///     serving.join().unwrap()
/// })?;
/// # Ok::<(), temper::Error>(())
/// ```
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    catalog: Catalog,
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("address", &self.address).finish_non_exhaustive()
    }
}

impl Server {
    /// Binds the address in `options`, and loads `model`, a source as [`Model::load`] takes it.
    ///
    /// Clients can connect from now on, and are answered once [`Server::run`] is called.
    pub fn bind(model: &str, adapters: AdapterSet, options: ServeOptions, monitor: &dyn Monitor) -> Result<Self> {
        check_names(model, &adapters)?;
        options.check()?;
        // A port that is taken should show before the model is loaded.
        let cannot_listen = |cause| listen_error(options.address, &cause);
        let listener = TcpListener::bind(options.address).map_err(cannot_listen)?;
        let address = listener.local_addr().map_err(cannot_listen)?;

        let mut loaded = Model::load(model, options.precision, monitor)?;
        if let Some(gigabytes) = options.kv_cache_gb {
            loaded = loaded.with_kv_cache_gb(gigabytes)?;
        }
        loaded.pretrained.tokenizer.warn_if_plain(monitor);
        check_memory(&loaded, &adapters, &options)?;
        Ok(Self { listener, address, catalog: Catalog::new(model, loaded, adapters, options) })
    }

    /// Returns the address that the server listens on, with the port that the system chose if the options had port 0.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Answers requests until [`Monitor::should_stop`] returns `true`, and the requests under way have been answered.
    ///
    /// It blocks the calling thread, computes on the current `rayon` pool, and holds one of that pool's threads all the
    /// while. A program that has other work for `rayon` should therefore call it within `ThreadPool::install` of a pool
    /// of its own. When it returns, the port is closed and the model is freed.
    pub fn run(self, monitor: &dyn Monitor) -> Result<()> {
        let Self { listener, address, catalog } = self;
        let (job_sender, job_receiver) = mpsc::channel();
        let handler = Arc::new(RequestHandler::new(catalog, job_sender));
        on_thread_pool(|| {
            let catalog = &handler.catalog;
            let engine = Engine::new(&catalog.model.pretrained, &catalog.adapters(), monitor)?;
            let router = routes::router(Arc::clone(&handler));
            let mut http = HttpThread::spawn(listener, router).map_err(|cause| listen_error(address, &cause))?;
            monitor.note(&format!("Serving {} at http://{address}/v1", catalog.names().join(", ")));

            let mut last_busy = Instant::now();
            engine.run(job_receiver, &handler.metrics, |state| {
                if state == EngineState::Busy || http.is_accepting() {
                    last_busy = Instant::now();
                }
                if http.is_accepting() && monitor.should_stop() {
                    monitor.note("Stopping once the replies under way are complete; another signal stops at once");
                    http.stop_accepting();
                }
                !http.is_finished() && last_busy.elapsed() < LINGER
            });
            http.close();
            Ok(())
        })
    }
}

/// Returns an error unless the KV cache of a full queue fits in memory, with prompts as long as the longest reply.
fn check_memory(model: &Model, adapters: &AdapterSet, options: &ServeOptions) -> Result<()> {
    let context = model.pretrained.decoder.config.max_position_embeddings;
    let longest_sequence = context.min(options.max_tokens.saturating_mul(2));
    let estimate = model
        .memory_for(&adapters.router.adapters())
        .attributed_to("--max-tokens and --max-queue".into(), "lower them")
        .with_generation((options.max_queue + CACHED_SEQUENCES) as f64, longest_sequence);
    model.check_memory(estimate)
}

fn listen_error(address: SocketAddr, cause: &io::Error) -> Error {
    Error::failure(address, format!("the server cannot listen here: {cause}"), "choose another --port or --host")
}

/// The thread that speaks HTTP, on a `tokio` runtime of its own. Dropping a sender gives its signal.
struct HttpThread {
    thread: JoinHandle<()>,
    stop_accepting: Option<oneshot::Sender<()>>,
    close: oneshot::Sender<()>,
}

impl HttpThread {
    fn spawn(listener: TcpListener, router: Router) -> io::Result<Self> {
        // The blocking threads encode prompts.
        let runtime = tokio::runtime::Builder::new_current_thread().max_blocking_threads(2).enable_all().build()?;
        listener.set_nonblocking(true)?;
        let listener = {
            let _context = runtime.enter();
            tokio::net::TcpListener::from_std(listener)?
        };
        let (stop_accepting, on_stop_accepting) = oneshot::channel();
        let (close, on_close) = oneshot::channel();
        let serve = move || runtime.block_on(connections::serve(listener, router, on_stop_accepting, on_close));
        let thread = std::thread::Builder::new().name("http".into()).spawn(serve)?;
        Ok(Self { thread, stop_accepting: Some(stop_accepting), close })
    }

    fn is_accepting(&self) -> bool {
        self.stop_accepting.is_some()
    }

    /// Closes the listener. The thread finishes once the requests under way have been answered.
    fn stop_accepting(&mut self) {
        self.stop_accepting = None;
    }

    fn is_finished(&self) -> bool {
        self.thread.is_finished()
    }

    /// Drops the connections that are left, and waits for the thread to end.
    fn close(mut self) {
        self.stop_accepting();
        drop(self.close);
        if let Err(panic) = self.thread.join() {
            std::panic::resume_unwind(panic);
        }
    }
}
