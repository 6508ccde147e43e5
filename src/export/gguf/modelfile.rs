//! Ollama's `Modelfile`: the prompt and the decoding settings of an export.
//!
//! Ollama takes templates in Go's syntax. One is made by rendering short conversations with the model's Jinja template,
//! and cutting out what stands between their turns.

use crate::data::{Message, PLACEHOLDER};

/// Renders turns, with the trained prompt and the start of the reply. Returns `None` if the template refuses them.
pub type Render<'a> = &'a dyn Fn(Vec<Message>) -> Option<String>;

/// How replies are decoded.
pub struct Decoding {
    /// It is `None` for a model that no run has judged, which keeps the defaults of the program that loads it.
    pub temperature: Option<f32>,
    pub top_k: Option<usize>,
    pub max_new_tokens: Option<usize>,
    /// The stop strings, and the texts of the end tokens.
    pub stop: Vec<String>,
}

/// What a chat template writes around the turns of a conversation.
pub struct TurnFrames {
    /// The text before the first user's turn, if the conversation has no system turn.
    opening: String,
    /// That text in two parts, around a system turn. It is `None` if the template takes none there.
    around_system: Option<[String; 2]>,
    /// It is `None` if earlier turns change the prompt in a way that these frames cannot.
    history: Option<HistoryFrames>,
    /// The text from the start of the last user's turn to that of the reply, cut wherever the user's words go.
    around_request: Vec<String>,
}

struct HistoryFrames {
    after_user: String,
    after_assistant: String,
}

impl TurnFrames {
    /// `prompt_start` is what the trained prompt puts before the user's words in the last turn.
    pub fn new(render: Render, prompt_start: &str) -> Option<Self> {
        let pieces = |roles: &[&str]| -> Option<Vec<String>> {
            let rendered = render(roles.iter().map(|&role| Message::new(role, PLACEHOLDER)).collect())?;
            Some(rendered.split(PLACEHOLDER).map(str::to_owned).collect())
        };
        let mut around_request = pieces(&["user"]).filter(|pieces| pieces.len() > 1)?;
        let num_pieces = around_request.len();
        // A template that trims the turn has trimmed the start of the prompt.
        let candidates = [prompt_start, prompt_start.trim_start()];
        let prompt_start = candidates.into_iter().find(|start| around_request[0].ends_with(start)).unwrap_or_default();
        let before_request = |piece: &String| piece.strip_suffix(prompt_start).map(str::to_owned);
        let opening = before_request(&around_request[0])?;
        around_request[0] = prompt_start.to_owned();

        let around_system = pieces(&["system", "user"])
            .filter(|pieces| pieces.len() == num_pieces + 1 && pieces[2..] == around_request[1..])
            .and_then(|pieces| Some([pieces[0].clone(), before_request(&pieces[1])?]));
        let history = pieces(&["user", "assistant", "user", "assistant", "user"]).and_then(|pieces| {
            let [first, after_user, after_assistant, after_second_user, before_last, rest @ ..] = &pieces[..] else {
                return None;
            };
            let is_regular = *first == opening
                && after_user == after_second_user
                && before_request(before_last).as_ref() == Some(after_assistant)
                && *rest == around_request[1..];
            is_regular
                .then(|| HistoryFrames { after_user: after_user.clone(), after_assistant: after_assistant.clone() })
        });
        Some(Self { opening, around_system, history, around_request })
    }

    /// Returns whether the template can have earlier turns.
    pub fn has_history(&self) -> bool {
        self.history.is_some()
    }

    /// Returns the template in Go's syntax. Every action trims the line break before it.
    fn to_go_template(&self) -> String {
        let mut lines = Vec::new();
        match &self.around_system {
            Some([before, after]) => lines.extend([
                format!("{{{{- if .System }}}}{}{{{{ .System }}}}{}", go_text(before), go_text(after)),
                format!("{{{{- else }}}}{}{{{{ end }}}}", go_text(&self.opening)),
            ]),
            None => lines.push(go_text(&self.opening)),
        }
        let request: Vec<String> = self.around_request.iter().map(|piece| go_text(piece)).collect();
        lines.extend([
            "{{- range $index, $message := .Messages }}".to_owned(),
            format!("{{{{- if eq (len (slice $.Messages $index)) 1 }}}}{}", request.join("{{ .Content }}")),
        ]);
        if let Some(HistoryFrames { after_user, after_assistant }) = &self.history {
            for (role, after) in [("user", after_user), ("assistant", after_assistant)] {
                lines.push(format!("{{{{- else if eq .Role \"{role}\" }}}}{{{{ .Content }}}}{}", go_text(after)));
            }
        }
        lines.extend(["{{- end }}".to_owned(), "{{- end }}".to_owned()]);
        lines.join("\n")
    }
}

/// Returns an action that writes `text`. Within it, no text can be taken for an action or for the template's end.
fn go_text(text: &str) -> String {
    if text.is_empty() {
        return String::new();
    }
    let mut quoted = String::new();
    for character in text.chars() {
        match character {
            '\n' => quoted += r"\n",
            '\\' => quoted += r"\\",
            '"' => quoted += r"\x22",
            // Ollama drops from a Modelfile whatever Go does not count as printable.
            _ if character == ' ' || character.is_ascii_graphic() || character.is_alphanumeric() => {
                quoted.push(character)
            }
            _ => quoted += &format!(r"\U{:08x}", u32::from(character)),
        }
    }
    format!("{{{{ \"{quoted}\" }}}}")
}

/// Returns whether a Modelfile, which has no escapes, can hold this stop string.
pub fn can_quote(stop: &str) -> bool {
    !stop.contains(r#"""""#) && !stop.contains(|character: char| character.is_control() && !"\n\t".contains(character))
}

/// Returns the Modelfile. Without `frames`, the user's text is continued as it is.
pub fn modelfile(model_file: &str, frames: Option<&TurnFrames>, decoding: &Decoding) -> String {
    let template = frames.map_or("{{ .Prompt }}".to_owned(), TurnFrames::to_go_template);
    let mut parameters = Vec::new();
    if let Some(temperature) = decoding.temperature {
        let top_k = decoding.top_k.unwrap_or(0);
        parameters.extend([format!("temperature {temperature}"), format!("top_k {top_k}"), "top_p 1".to_owned()]);
    }
    // Ollama's default penalises the tokens of the prompt, and so every label that the prompt names.
    parameters.push("repeat_penalty 1".to_owned());
    parameters.extend(decoding.max_new_tokens.map(|limit| format!("num_predict {limit}")));
    for stop in decoding.stop.iter().filter(|stop| can_quote(stop)) {
        let quote = if stop.contains(['"', '\n']) { r#"""""# } else { "\"" };
        parameters.push(format!("stop {quote}{stop}{quote}"));
    }
    let parameters: String = parameters.iter().map(|parameter| format!("PARAMETER {parameter}\n")).collect();
    format!("FROM ./{model_file}\nTEMPLATE \"\"\"{template}\"\"\"\n{parameters}")
}
