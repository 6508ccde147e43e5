//! `temper chat`.

use std::io::IsTerminal;

use clap::Args;
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use serde_json::json;

use super::flags::{AsTrainedArgs, ModelArgs, ReplyFormatArgs, precision_for};
use super::signals;
use super::terminal::Terminal;
use super::text::printable;
use crate::api::overrides::FormatOverrides;
use crate::api::{Chat, GenerateOptions, Model, model_source};
use crate::data::Message;
use crate::generate::{FinishReason, Reply};
use crate::util::error::{Error, ErrorKind, Result, did_you_mean};
use crate::util::monitor::Monitor;

/// The most tokens in a reply of a model that was not trained with a limit.
const DEFAULT_MAX_NEW_TOKENS: usize = 1024;
const COMMANDS: [&str; 5] = ["/compare", "/undo", "/clear", "/help", "/exit"];
const HELP: &str = "\
/compare  show the base model's answer after the adapter's, or stop showing it
/undo     forget the last message and its reply
/clear    begin a new conversation
/exit     leave, as Ctrl-D does
End a line with \\ to go on in the next. Ctrl-C stops a reply.";

#[derive(Args)]
pub struct ChatArgs {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    prompting: AsTrainedArgs,
    /// Show the base model's answer to the same prompt after each of the adapter's
    #[arg(long, requires = "adapter")]
    compare: bool,
    /// A system turn, in place of the adapter's
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    #[command(flatten)]
    format: ReplyFormatArgs,
    /// The most tokens in a reply [default: the adapter's limit, or 1024]
    #[arg(long, value_name = "N")]
    max_new_tokens: Option<usize>,
    /// 0 is greedy [default: 0, or as saved with the value heads of ILQL]
    #[arg(long, value_name = "T")]
    temperature: Option<f32>,
    /// Sample only from the K likeliest tokens; 0 is all
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Sample only from the likeliest tokens that reach this probability
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// The seed of the sampling
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Print one JSON line for each reply, in place of streaming it
    #[arg(long)]
    json: bool,
}

/// A conversation in the terminal.
struct Session<'a> {
    arguments: &'a ChatArgs,
    terminal: &'a Terminal,
    print: fn(&str) -> Result<()>,
    chat: Chat<'a>,
    /// The model without its adapter, while its answers are shown too.
    base: Option<Chat<'a>>,
    /// The user's turns and the replies, without a system turn.
    history: Vec<Message>,
}

/// Answers each line of standard input, and writes the replies with `print`.
pub fn run(arguments: &ChatArgs, terminal: &Terminal, print: fn(&str) -> Result<()>) -> Result<String> {
    let adapter = arguments.model.load_adapter()?;
    let schema = arguments.format.read_schema()?;
    let source = model_source(arguments.model.model.as_deref(), adapter.as_ref())?;
    let model = Model::load(&source, precision_for(arguments.model.precision, &adapter), terminal)?;

    let as_trained = arguments.prompting.as_trained;
    let trained = model.trained_format(adapter.as_ref()).filter(|_| as_trained);
    let saved = model.saved_decoding(adapter.as_ref()).filter(|_| trained.is_some());
    let mut trained = trained.cloned().unwrap_or_default();
    trained.max_new_tokens.get_or_insert(DEFAULT_MAX_NEW_TOKENS);
    let overrides = FormatOverrides {
        max_new_tokens: arguments.max_new_tokens.map(Some),
        has_schema: schema.is_some(),
        ..FormatOverrides::default()
    };
    let from_training = GenerateOptions::from_training(&trained, saved, &overrides);
    let options = GenerateOptions {
        temperature: arguments.temperature.unwrap_or(from_training.temperature),
        top_k: arguments.top_k,
        top_p: arguments.top_p,
        seed: arguments.seed,
        schema,
        template_variables: arguments.format.template_variables(),
        as_trained,
        ..from_training
    };

    let chat = model.chat(adapter.as_ref(), &options, terminal)?;
    let base = if arguments.compare { Some(chat.without_adapter(terminal)?) } else { None };
    Session { arguments, terminal, print, chat, base, history: Vec::new() }.run()?;
    Ok(String::new())
}

impl Session<'_> {
    fn run(&mut self) -> Result<()> {
        let is_interactive = std::io::stdin().is_terminal();
        if is_interactive {
            self.terminal.note("Type a message, or /help.");
        }
        if self.chat.takes_single_inputs() {
            self.terminal.note("The model was trained on single inputs, so each message is answered on its own.");
        }
        let mut editor = DefaultEditor::new().map_err(reading_error)?;
        while let Some(message) = read_message(&mut editor)? {
            // A path or a fraction may begin with a slash too, but a command is one word of letters.
            let is_command = message.trim().strip_prefix('/').is_some_and(|word| word.chars().all(char::is_alphabetic));
            let result = match message.trim() {
                "" => continue,
                "/exit" | "/quit" | "/bye" => break,
                command if is_command => self.run_command(command),
                _ => self.answer(message),
            };
            match result {
                // A person can try something else, and a script should know that it failed.
                Err(error) if is_interactive && error.kind() == ErrorKind::Input => {
                    self.terminal.print_line(&format!("error: {error}"));
                }
                Err(error) if is_interactive && error.kind() == ErrorKind::Interrupted && signals::take_ctrl_c() => {
                    self.terminal.note("\nStopped. The message and its reply are not kept.");
                }
                other => other?,
            }
        }
        Ok(())
    }

    fn run_command(&mut self, command: &str) -> Result<()> {
        let note = match command {
            "/help" => HELP,
            "/clear" => {
                self.history.clear();
                "The conversation begins anew."
            }
            "/undo" => {
                self.history.truncate(self.history.len().saturating_sub(2));
                "The last message and its reply are forgotten."
            }
            "/compare" if self.arguments.model.adapter.is_none() => {
                return Err(Error::input(command, "only the base model is loaded", "start the chat with --adapter"));
            }
            "/compare" if self.base.is_some() => {
                self.base = None;
                "Only the adapter answers."
            }
            "/compare" => {
                self.base = Some(self.chat.without_adapter(self.terminal)?);
                "The base model answers too. The conversation goes on from the adapter's replies."
            }
            _ => return Err(Error::input(command, "there is no such command", did_you_mean(command, &COMMANDS))),
        };
        self.terminal.note(note);
        Ok(())
    }

    fn answer(&mut self, message: String) -> Result<()> {
        let Self { arguments, terminal, print, .. } = *self;
        let user_turn = Message::new("user", message);
        let mut turns = Vec::from_iter(arguments.system.iter().map(|system| Message::new("system", system)));
        turns.extend(self.history.iter().chain([&user_turn]).cloned());

        let is_compared = self.base.is_some();
        let reply_as = |chat: &mut Chat, name: &str| -> Result<Reply> {
            let mut printed = Ok(());
            let mut label = if is_compared { format!("[{name}] ") } else { String::new() };
            let on_text = |text: &str| {
                if !arguments.json && printed.is_ok() {
                    let shown: Vec<String> = text.split('\t').map(printable).collect();
                    printed = print(&(std::mem::take(&mut label) + &shown.join("\t")));
                }
            };
            let reply = signals::while_stopping_gracefully(|| chat.reply(&turns, on_text, terminal))?;
            printed?;
            if !arguments.json {
                print("\n")?;
            }
            if reply.finish_reason == FinishReason::Length {
                terminal.note("The reply was cut off at --max-new-tokens, or where the model's context ends.");
            }
            Ok(reply)
        };
        let reply = reply_as(&mut self.chat, "adapter")?;
        let base_reply = self.base.as_mut().map(|base| reply_as(base, "base")).transpose()?;
        if arguments.json {
            let mut line = json!(reply);
            if let Some(base_reply) = base_reply {
                line["base"] = json!(base_reply);
            }
            print(&format!("{line}\n"))?;
        }
        if !self.chat.takes_single_inputs() {
            self.history.extend([user_turn, Message::new("assistant", reply.text)]);
        }
        Ok(())
    }
}

/// Reads lines until one does not end with a backslash. Returns `None` at the end of the input.
fn read_message(editor: &mut DefaultEditor) -> Result<Option<String>> {
    let mut message = String::new();
    loop {
        let line = match editor.readline(if message.is_empty() { "> " } else { "  " }) {
            Ok(line) => line,
            Err(ReadlineError::Interrupted) => return Ok(Some(String::new())),
            Err(ReadlineError::Eof) => return Ok((!message.is_empty()).then_some(message)),
            Err(cause) => return Err(reading_error(cause)),
        };
        let Some(unfinished) = line.strip_suffix('\\') else {
            message += &line;
            editor.add_history_entry(&message).map_err(reading_error)?;
            return Ok(Some(message));
        };
        message += unfinished;
        message.push('\n');
    }
}

fn reading_error(cause: ReadlineError) -> Error {
    Error::input(
        "standard input",
        format!("it cannot be read: {cause}"),
        "give UTF-8 text, with a message on each line",
    )
}
