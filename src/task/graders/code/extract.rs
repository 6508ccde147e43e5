//! Extracts the program from a reply that may wrap it in Markdown.

use std::sync::LazyLock;

use regex::Regex;

use crate::task::graders::patterns::regex;

const FENCE: &str = "```";

/// Matches a text that starts with an indented line, or has a line that starts like a Python statement.
static LOOKS_LIKE_CODE: LazyLock<Regex> =
    LazyLock::new(|| regex(r"\A\n*[ \t]+\S|(?m)^(?:def \w+\(|class \w+[(:]|import \w|from \S+ import |\w+ = )"));

/// Returns the first fenced block of `reply`, or the whole reply if it has no fence.
///
/// If the first fence closes a block that the prefill opened, the program is the text before that fence.
pub fn extract_code(reply: &str) -> String {
    let Some((before, after)) = reply.split_once(FENCE) else { return reply.to_owned() };
    let (language, block) = after.split_once('\n').unwrap_or((after, ""));
    let is_closing_fence =
        language.trim().is_empty() && LOOKS_LIKE_CODE.is_match(before) && !before.trim_end().ends_with(':');
    if is_closing_fence {
        return before.to_owned();
    }
    // A block within a list is indented like its fence.
    let before_on_line = before.rsplit('\n').next().unwrap_or_default();
    let indent = if before_on_line.trim().is_empty() { before_on_line } else { "" };
    let code = block.split(FENCE).next().unwrap_or(block);
    code.split_inclusive('\n').map(|line| line.strip_prefix(indent).unwrap_or(line)).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn code_is_found_with_and_without_fences() {
        for (reply, code) in [
            ("    return 1\n", "    return 1\n"),
            ("def f(): pass\n```\nUse it so:\n```python\nf()\n```", "def f(): pass\n"),
            ("Here it is:\n```python\ndef f(): pass\n```\nDone.", "def f(): pass\n"),
            ("Here it is:\n```\ndef f(): pass", "def f(): pass"),
            ("Steps:\n- take them\n    - add\nfrom the list\n```\ndef f(): pass\n```", "def f(): pass\n"),
            ("1. Write:\n   ```python\n   def f():\n       pass\n   ```", "def f():\n    pass\n"),
        ] {
            assert_eq!(super::extract_code(reply), code);
        }
    }
}
