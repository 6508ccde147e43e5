//! `serve`.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use clap::{Args, value_parser};

use super::flags::{AsTrained, dispatch, precision};
use super::terminal::Terminal;
use crate::adapter::Adapter;
use crate::config::Precision;
use crate::serve::{self, AUTO, BASE, Settings};
use crate::task::dispatch::{AdapterRouter, DispatchMode, RouteTarget};
use crate::util::error::{Error, Result};

const KEY_VARIABLE: &str = "TEMPER_API_KEY";

#[derive(Args)]
pub struct Serve {
    /// A Hugging Face name or a folder
    #[arg(long)]
    model: String,
    /// An adapter or run folder, with the name that requests give as their `model`; may be repeated
    #[arg(long, value_name = "NAME=DIR", value_parser = named)]
    adapter: Vec<(String, PathBuf)>,
    /// A folder of experts, each served under its folder's name, with any classifier for `auto`
    #[arg(long, value_name = "DIR", conflicts_with = "adapter")]
    experts: Option<PathBuf>,
    /// How the model `auto` picks an adapter; a small model does worse than chance by prompt [default: classifier]
    #[arg(long, value_name = "HOW", value_parser = dispatch())]
    dispatch: Option<DispatchMode>,
    #[command(flatten)]
    prompting: AsTrained,
    /// The weights' number format; auto keeps the checkpoint's values
    #[arg(long, value_name = "P", default_value = "auto", value_parser = precision())]
    precision: Precision,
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
}

fn named(text: &str) -> std::result::Result<(String, PathBuf), &'static str> {
    let pair = text.split_once('=').filter(|(name, folder)| !name.is_empty() && !folder.is_empty());
    pair.map(|(name, folder)| (name.into(), folder.into())).ok_or("write NAME=DIR, as in topics=runs/topics")
}

pub fn serve(arguments: Serve, terminal: &Terminal) -> Result<String> {
    let Serve {
        model: source, adapter, experts, dispatch, precision, host, port, api_key, max_tokens, max_queue, ..
    } = arguments;
    let as_trained = arguments.prompting.as_trained;
    let all =
        adapter.into_iter().map(|(name, folder)| Ok(RouteTarget { name, adapter: Adapter::load(&folder)?, folder }));
    let experts = match experts {
        Some(folder) => AdapterRouter::load(&folder, dispatch, terminal)?,
        None => AdapterRouter::from_targets(all.collect::<Result<_>>()?, dispatch),
    };
    if dispatch.is_some() {
        experts.check_can_route()?;
    }
    let mut names = vec![AUTO, BASE, &source];
    for RouteTarget { name, folder, .. } in &experts.targets {
        if names.contains(&&name[..]) {
            return Err(Error::input(
                folder.display(),
                format!("the name `{name}` is taken"),
                "give the adapter another",
            ));
        }
        names.push(name);
    }
    let api_key = api_key.or(std::env::var_os(KEY_VARIABLE).map(|key| key.to_string_lossy().into_owned()));
    if api_key.as_ref().is_some_and(|key| key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic())) {
        let remedy = "use letters, digits and punctuation, or set no key at all";
        return Err(Error::input(
            format!("--api-key or {KEY_VARIABLE}"),
            "the key is empty, or cannot be sent in a header",
            remedy,
        ));
    }
    terminal.catch_interrupts();
    let (address, max_tokens, max_queue) = (SocketAddr::new(host, port), max_tokens as usize, max_queue.into());
    serve::serve(
        Settings { source, precision, address, api_key, as_trained, max_tokens, max_queue },
        experts,
        terminal,
    )?;
    Ok(String::new())
}
