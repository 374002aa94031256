//! Writes the steps of an SDK's template as a Dockerfile. A user's text is always quoted, and so is never
//! read as an instruction.

use std::path::Path;

use mvm_envd::{DEFAULT_USER, PROGRAM, SET_UP, SHELL};
use serde::Deserialize;
use serde_json::json;

use crate::error::{Error, Result};
use crate::guest::GuestSetup;
use crate::ids;

/// The name of `mvm-envd` in the build's context.
pub(super) const ENVD: &str = "mvm-envd";
const MAX_STEPS: usize = 500;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Step {
    #[serde(rename = "type")]
    kind: String,
    args: Vec<String>,
    pub files_hash: Option<String>,
    pub force: Option<bool>,
}

/// A Dockerfile whose one image is named `base`.
pub(super) struct Translation {
    /// Each line, with the number of the SDK's step that it is for. The base is step 0.
    pub lines: Vec<(String, usize)>,
    /// The user and the working folder after the last step.
    pub setup: GuestSetup,
}

impl Translation {
    /// `setup` is that of the template which is built on, if any.
    pub fn new(steps: &[Step], setup: GuestSetup) -> Result<Self> {
        if steps.len() > MAX_STEPS {
            return Err(Error::invalid(format!("a template has at most {MAX_STEPS} steps")));
        }
        let mut translation = Self { lines: Vec::new(), setup };
        // Each upload is a stage, since `ADD` unpacks an archive.
        for (number, hash) in
            (1..).zip(steps).filter_map(|(number, step)| Some((number, step.files_hash.as_ref()?)))
        {
            ids::check_name("an archive's hash", hash)?;
            translation.push(
                number,
                [format!("FROM scratch AS files{number}"), format!("ADD {hash}.tar /")],
            );
        }
        let start = [
            "FROM base",
            "USER 0:0",
            &format!("COPY {ENVD} {PROGRAM}"),
            &format!("RUN {}", json!([PROGRAM, SET_UP])),
        ];
        translation.push(0, start.map(String::from));
        let folder = translation.setup.workdir.clone().unwrap_or(format!("/home/{DEFAULT_USER}"));
        translation.push(
            0,
            [user_line(translation.user())?, format!("WORKDIR {}", quote(&folder, true)?)],
        );
        for (number, step) in (1..).zip(steps) {
            let lines = translation.translate(number, step)?;
            translation.push(number, lines);
        }
        Ok(translation)
    }

    pub fn text(&self) -> String {
        self.lines.iter().flat_map(|(line, _)| [line, "\n"]).collect()
    }

    fn push(&mut self, step: usize, lines: impl IntoIterator<Item = String>) {
        self.lines.extend(lines.into_iter().map(|line| (line, step)));
    }

    fn user(&self) -> &str {
        self.setup.user.as_deref().unwrap_or(DEFAULT_USER)
    }

    fn translate(&mut self, number: usize, step: &Step) -> Result<Vec<String>> {
        let optional = |index: usize| step.args.get(index).filter(|it| !it.is_empty());
        Ok(match (step.kind.to_ascii_uppercase().as_str(), &step.args[..]) {
            ("RUN", [script, ..]) => {
                // JSON's escape keeps a `<<` from being taken for a heredoc.
                let run = format!(
                    "RUN {}",
                    json!([PROGRAM, SHELL, script]).to_string().replace('<', "\\u003c")
                );
                match optional(1) {
                    Some(user) => vec![user_line(user)?, run, user_line(self.user())?],
                    None => vec![run],
                }
            }
            ("COPY", [source, target, ..]) if step.files_hash.is_some() => {
                let owner = optional(2).map_or(self.user(), String::as_str);
                check_user(owner)?;
                let mode = optional(3).map(|mode| u32::from_str_radix(mode, 8)).transpose();
                let mode = mode.map_err(|_| Error::invalid("a mode is an octal number"))?;
                let mode = mode.map(|mode| format!(" --chmod={mode:o}")).unwrap_or_default();
                let paths = json!([quote(source, true)?, quote(target, true)?])
                    .to_string()
                    .replace('<', "\\u003c");
                vec![format!("COPY --from=files{number} --chown={owner}{mode} {paths}")]
            }
            ("ENV", pairs) if !pairs.is_empty() && pairs.len() % 2 == 0 => {
                // As in E2B, a value may refer to other variables.
                let pair = |pair: &[String]| {
                    ids::check_name("a variable's name", &pair[0])?;
                    Ok(format!(" {}={}", pair[0], quote(&pair[1], false)?))
                };
                vec![format!("ENV{}", pairs.chunks(2).map(pair).collect::<Result<String>>()?)]
            }
            ("WORKDIR", [folder]) => {
                let old = self.setup.workdir.clone().unwrap_or(format!("/home/{DEFAULT_USER}"));
                let folder = Path::new(&old).join(folder).display().to_string();
                vec![format!("WORKDIR {}", quote(self.setup.workdir.insert(folder), true)?)]
            }
            ("USER", [user, ..]) => {
                self.setup.user = user.split(':').next().map(String::from);
                vec![user_line(user)?]
            }
            (kind, _) => {
                return Err(Error::unsupported(format!(
                    "the step {kind:.20} with these arguments"
                )));
            }
        })
    }
}

fn user_line(user: &str) -> Result<String> {
    check_user(user).map(|()| format!("USER {user}"))
}

fn check_user(user: &str) -> Result<()> {
    user.splitn(2, ':').try_for_each(|name| ids::check_name("a user's name", name))
}

/// Quotes a word. Unless it `is_literal`, `$NAME` in it stands for a variable.
fn quote(text: &str, is_literal: bool) -> Result<String> {
    if text.contains(['\n', '\r', '\0']) {
        return Err(Error::unsupported("a line break in a path or in a template's variable"));
    }
    let text = text.replace('\\', "\\\\").replace('"', "\\\"");
    Ok(format!("\"{}\"", if is_literal { text.replace('$', "\\$") } else { text }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn translate(kind: &str, args: &[&str]) -> Result<String> {
        let args = args.iter().map(|it| it.to_string()).collect();
        let step = Step {
            kind: kind.to_owned(),
            args,
            files_hash: (kind == "COPY").then(|| "ab".into()),
            force: None,
        };
        Ok(Translation::new(&[step], GuestSetup::default())?.text())
    }

    #[test]
    fn no_text_of_a_users_becomes_an_instruction() {
        let attack = "a\" <<END\nFROM other";
        let text = translate("RUN", &[attack]).unwrap();
        let parsed = mvm_builder::Dockerfile::parse(&text, Default::default(), None).unwrap();
        assert_eq!((parsed.bases(), text.lines().count()), (&["base".to_owned()][..], 7));
        for (kind, args) in [
            ("RUN", &["ls", attack][..]),
            ("USER", &[attack]),
            ("WORKDIR", &[attack]),
            ("ENV", &["A", attack]),
            ("ENV", &["A=b B", "c"]),
            ("COPY", &[attack, "b"]),
            ("COPY", &["a", "b", "root --from=other"]),
            ("FROM", &["other"]),
        ] {
            assert!(translate(kind, args).is_err(), "{kind} {args:?}");
        }
    }
}
