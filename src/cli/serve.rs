//! `temper serve`.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use clap::{Args, value_parser};

use super::flags::{AsTrainedArgs, KvCacheArgs, dispatch_parser, precision_for, precision_parser};
use super::terminal::Terminal;
use crate::api::{AdapterSet, model_source};
use crate::config::Precision;
use crate::serve::{API_KEY_VARIABLE, ServeOptions, Server};
use crate::task::dispatch::DispatchMode;
use crate::util::error::Result;

#[derive(Args)]
pub struct ServeArgs {
    /// A Hugging Face name or a folder [default: the first adapter's own]
    #[arg(long)]
    model: Option<String>,
    /// An adapter or run folder, with the name that requests give as their `model`; may be repeated
    #[arg(long, value_name = "NAME=DIR", value_parser = parse_named_folder)]
    adapter: Vec<NamedFolder>,
    /// A folder of experts, each served under its folder's name, with any classifier for `auto`
    #[arg(long, value_name = "DIR", conflicts_with = "adapter")]
    experts: Option<PathBuf>,
    /// How the model `auto` picks an adapter; a small model does worse than chance by prompt [default: classifier]
    #[arg(long, value_name = "HOW", value_parser = dispatch_parser())]
    dispatch: Option<DispatchMode>,
    #[command(flatten)]
    prompting: AsTrainedArgs,
    /// The weights' number format; auto keeps the checkpoint's values [default: the adapters' int8 or int4, or auto]
    #[arg(long, value_name = "P", value_parser = precision_parser())]
    precision: Option<Precision>,
    /// The address to listen on; any but loopback needs a key
    #[arg(long, value_name = "IP", default_value = "127.0.0.1")]
    host: IpAddr,
    /// 0 takes a free one
    #[arg(long, value_name = "N", default_value_t = 8000)]
    port: u16,
    /// The key that clients must send. Others can see a command line, so prefer TEMPER_API_KEY
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// The most tokens that a reply may be asked for
    #[arg(long, value_name = "N", default_value_t = 4096, value_parser = value_parser!(u32).range(1..))]
    max_tokens: u32,
    /// The most replies that may be waiting or under way
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = value_parser!(u16).range(1..))]
    max_queue: u16,
    #[command(flatten)]
    kv_cache: KvCacheArgs,
}

/// One `--adapter NAME=DIR`.
#[derive(Clone)]
struct NamedFolder {
    name: String,
    folder: PathBuf,
}

fn parse_named_folder(text: &str) -> std::result::Result<NamedFolder, &'static str> {
    match text.split_once('=') {
        Some((name, folder)) if !name.is_empty() && !folder.is_empty() => {
            Ok(NamedFolder { name: name.into(), folder: folder.into() })
        }
        _ => Err("write NAME=DIR, as in topics=runs/topics"),
    }
}

pub fn run(arguments: &ServeArgs, terminal: &Terminal) -> Result<String> {
    let adapters = load_adapters(arguments, terminal)?;
    let key_in_environment = std::env::var_os(API_KEY_VARIABLE).map(|key| key.to_string_lossy().into_owned());
    let options = ServeOptions {
        precision: precision_for(arguments.precision, adapters.router.adapters()),
        address: SocketAddr::new(arguments.host, arguments.port),
        api_key: arguments.api_key.clone().or(key_in_environment),
        as_trained: arguments.prompting.as_trained,
        max_tokens: arguments.max_tokens as usize,
        max_queue: arguments.max_queue.into(),
        kv_cache_gb: arguments.kv_cache.kv_cache_gb,
    };
    terminal.catch_interrupts();
    let source = model_source(arguments.model.as_deref(), adapters.router.adapters().first().copied())?;
    Server::bind(&source, adapters, options, terminal)?.run(terminal)?;
    Ok(String::new())
}

fn load_adapters(arguments: &ServeArgs, terminal: &Terminal) -> Result<AdapterSet> {
    let mode = arguments.dispatch.unwrap_or(DispatchMode::Classifier);
    let adapters = match &arguments.experts {
        Some(folder) => AdapterSet::load(folder, mode, terminal)?,
        None => {
            let folders: Vec<(&str, &Path)> =
                arguments.adapter.iter().map(|named| (named.name.as_str(), named.folder.as_path())).collect();
            AdapterSet::load_named(&folders, mode)?
        }
    };
    // Unless dispatch is asked for, adapters that nothing can pick among are still served by name.
    if arguments.dispatch.is_some() {
        adapters.check_dispatch()?;
    }
    Ok(adapters)
}
