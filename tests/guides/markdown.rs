//! Extracts a guide's commands from its Markdown, and compares their output with what it shows.
//!
//! Two kinds of fenced block count, and all others are ignored:
//!
//! - In a `console` block, a line that starts with a prompt (`$`, `#`, or a host's name and `$`) is
//!   a command. The lines up to the next prompt are its output.
//! - A block whose opening line ends in `file=PATH` is a file that the reader is told to save.

use std::sync::LazyLock;

use regex::Regex;

static COMMAND: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"^([a-z]*\$|#) (.+)").unwrap());

/// Patterns for the parts of the output that differ between runs. Where a guide shows such a part,
/// any text that matches the same pattern is accepted.
const VARYING: [&str; 3] =
    [r"\b\d{4}-\d\d-\d\dT[\d:.]+Z", r"\b[0-9a-f]{12,}\b", r"\b\d+(?:\.\d+)? (?:B|[KMGT]iB|ms|s)\b"];

/// One command of a guide.
#[derive(Debug, PartialEq)]
pub struct Step {
    /// The command's line number in the guide.
    pub line: usize,
    /// The prompt, which selects the shell. It is empty for a file, which the first shell writes.
    pub prompt: String,
    pub command: String,
    /// The output that the guide shows.
    pub output: String,
}

pub fn steps(markdown: &str) -> Vec<Step> {
    let mut steps = Vec::new();
    let mut lines = (1..).zip(markdown.lines());
    while let Some((line, text)) = lines.next() {
        let Some(info) = text.strip_prefix("```") else { continue };
        let block: Vec<(usize, &str)> =
            lines.by_ref().take_while(|(_, text)| *text != "```").collect();
        if info == "console" {
            steps.extend(console_steps(&block));
        } else if let Some((_, path)) = info.split_once(" file=") {
            let content: String = block.iter().flat_map(|(_, text)| [*text, "\n"]).collect();
            let command = format!("cat > {path} <<'END_OF_FILE'\n{content}END_OF_FILE");
            steps.push(Step { line, prompt: String::new(), command, output: String::new() });
        }
    }
    steps
}

fn console_steps(block: &[(usize, &str)]) -> Vec<Step> {
    let mut steps: Vec<Step> = Vec::new();
    for &(line, text) in block {
        if let Some(parts) = COMMAND.captures(text) {
            let (prompt, command) = (parts[1].to_owned(), parts[2].to_owned());
            steps.push(Step { line, prompt, command, output: String::new() });
        } else {
            let step = steps.last_mut().expect("a console block starts with a command");
            step.output.extend([text, "\n"]);
        }
    }
    steps
}

/// Whether `real` is the output that a guide shows as `shown`.
///
/// Spacing is ignored. Timestamps, ids, sizes, times and numbers of several digits may differ. A
/// single digit must be equal, since it is a count or an exit status. `...` stands for any text
/// within a line, or for any number of lines if it is on a line by itself.
pub fn output_matches(shown: &str, real: &str) -> bool {
    let mut pattern = String::new();
    for line in normalized_lines(shown) {
        if line == "..." {
            pattern.push_str(r"(?:.*\n)*");
        } else {
            let parts: Vec<String> = line.split("...").map(text_pattern).collect();
            pattern.push_str(&parts.join(".*"));
            pattern.push('\n');
        }
    }
    let real: String = normalized_lines(real).map(|line| line + "\n").collect();
    Regex::new(&format!(r"\A{pattern}\z")).unwrap().is_match(&real)
}

fn normalized_lines(text: &str) -> impl Iterator<Item = String> {
    text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
}

/// Turns `text` into a regular expression in which only the varying parts are not literal.
fn text_pattern(text: &str) -> String {
    static PART: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(&format!(r"({})|\b\d\d+\b", VARYING.join(")|("))).unwrap());
    let (mut pattern, mut end) = (String::new(), 0);
    for groups in PART.captures_iter(text) {
        let part = groups.get(0).unwrap();
        let kind = (0..VARYING.len()).find(|kind| groups.get(kind + 1).is_some());
        pattern.push_str(&regex::escape(&text[end..part.start()]));
        pattern.push_str(kind.map_or(r"\d+", |kind| VARYING[kind]));
        end = part.end();
    }
    pattern + &regex::escape(&text[end..])
}

#[test]
fn only_console_blocks_and_files_become_steps() {
    let markdown = "# Title\n```sh\n$ skipped\n```\n```toml file=a.toml\n# note\n```\n\
                    ```console\nb$ one\nfirst\nsecond\n# two\n```\n$ prose\n";
    let step = |line, prompt: &str, command: &str, output: &str| Step {
        line,
        prompt: prompt.to_owned(),
        command: command.to_owned(),
        output: output.to_owned(),
    };
    assert_eq!(
        steps(markdown),
        [
            step(5, "", "cat > a.toml <<'END_OF_FILE'\n# note\nEND_OF_FILE", ""),
            step(9, "b$", "one", "first\nsecond\n"),
            step(12, "#", "two", ""),
        ]
    );
}

#[test]
fn only_the_varying_parts_of_the_output_may_differ() {
    for (shown, real, expected) in [
        ("", "", true),
        ("", "warning\n", false),
        ("a   b\n", "a b\r\n", true),
        ("a\n", "a\nb\n", false),
        ("a.c\n", "abc\n", false),
        ("OK 1\n", "OK 2\n", false),
        ("page 515\n", "page 7\n", true),
        ("(556900391281): 17.7 MiB in 798 ms\n", "(e10cc8538597): 0 B in 1.23 s\n", true),
        ("17.7 MiB\n", "much\n", false),
        ("from 2026-12-31T09:51:32Z\n", "from 2027-01-01T00:00:00Z\n", true),
        ("a ... d\n", "a b c d\n", true),
        ("a ...\n", "a b\nc\n", false),
        ("a\n...\nd\n", "a\nb\nc\nd\n", true),
        ("a\n...\nd\n", "a\nb\n", false),
    ] {
        assert_eq!(output_matches(shown, real), expected, "{shown:?} and {real:?}");
    }
}
