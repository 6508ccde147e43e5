//! Asks which reading of the data is meant, or stops with the command for each.

use std::io::{BufRead, IsTerminal, Write};

use super::arguments::InitArgs;
use crate::cli::text::{printable, shell_command};
use crate::init::{InitOptions, Question};
use crate::util::error::{Error, Result};

/// Returns the options of the reading that the user picks. Without a terminal or an answer, it is an error.
pub fn settle(mut question: Question, arguments: &InitArgs) -> Result<InitOptions> {
    let data = arguments.data[0].display();
    if std::io::stdin().is_terminal()
        && std::io::stderr().is_terminal()
        && let Some(index) =
            ask(&format!("{data}: {}", question.problem), &question, std::io::stdin().lock(), std::io::stderr())
    {
        return Ok(question.readings.swap_remove(index).options);
    }
    let mut help = "run one of these:".to_owned();
    for reading in &question.readings {
        let words = arguments.to_words(&reading.options);
        let command = shell_command(&words.iter().map(String::as_str).collect::<Vec<_>>());
        help += &format!("\n    # {}\n    {command}", one_line(&reading.description));
    }
    Err(Error::input(data, question.problem, help))
}

/// A line break in a column's name must not end the comment that it stands in.
fn one_line(text: &str) -> String {
    text.replace(['\n', '\r'], " ")
}

/// Lists the readings, and reads lines until one is the number of a reading. Returns `None` at the end of the input.
fn ask(heading: &str, question: &Question, input: impl BufRead, mut output: impl Write) -> Option<usize> {
    let num_readings = question.readings.len();
    writeln!(output, "{}.", printable(heading)).ok()?;
    for (index, reading) in question.readings.iter().enumerate() {
        writeln!(output, "  {}  {}", index + 1, printable(&one_line(&reading.description))).ok()?;
    }
    let mut lines = input.lines();
    loop {
        write!(output, "Which is it (1 to {num_readings})? ").ok()?;
        output.flush().ok()?;
        if let Ok(number) = lines.next()?.ok()?.trim().parse::<usize>()
            && (1..=num_readings).contains(&number)
        {
            return Some(number - 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::init::Reading;

    #[test]
    fn it_asks_until_it_gets_a_number_or_the_input_ends() {
        let reading = |description: &str| Reading { description: description.into(), options: InitOptions::default() };
        let question = Question { problem: String::new(), readings: vec![reading("a\nb"), reading("c")] };
        let mut shown = Vec::new();
        assert_eq!(ask("Open", &question, &b"\n3\n 2 \n"[..], &mut shown), Some(1));
        let expected = format!("Open.\n  1  a b\n  2  c\n{}", "Which is it (1 to 2)? ".repeat(3));
        assert_eq!(String::from_utf8(shown).unwrap(), expected);
        assert_eq!(ask("Open", &question, &b"yes\n"[..], Vec::new()), None);
    }
}
