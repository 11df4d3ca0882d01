//! What surveys have found, and how the model is told of it.

use std::collections::BTreeMap;

use berth_api::v1::SurveyFinished;

use crate::core::State;
use crate::core::context::size;
use crate::core::slots::slot;

pub const TOPIC: &str = "surroundings/";
const SYSTEM: &str = "system";
const SECRETS: &str = "secrets";
/// The share of the input budget for one instruction file, and for all of them.
const FILE_SHARE: usize = 8;
const TOTAL_SHARE: usize = 6;
/// Stands in for the text of a file that the model must fetch itself.
pub const READ_IT: &str = "Read the file before you work there.";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Facts {
    pub system: String,
    /// `None` until the session has had one.
    pub secret_names: Option<Vec<String>>,
    /// For the secrets that the proxy adds, the hosts that get them.
    pub secret_hosts: BTreeMap<String, String>,
    /// By path. A removed file stays, empty, since a rewind may bring back a message that states it.
    pub instructions: BTreeMap<String, String>,
}
slot!(Facts, Lineage);

impl Facts {
    /// Records a survey, and returns the keys of the facts that it changed.
    pub fn update(&mut self, survey: &SurveyFinished) -> Vec<String> {
        let mut changed = Vec::new();
        if !survey.system.is_empty() {
            self.system.clone_from(&survey.system);
            changed.push(SYSTEM.into());
        }
        if self.has_other_secrets(survey) {
            self.secret_names = Some(survey.secret_names.clone());
            self.secret_hosts.clone_from(&survey.secret_hosts);
            changed.push(SECRETS.into());
        }
        for file in &survey.instructions {
            self.instructions.insert(file.path.clone(), file.text.clone());
            changed.push(file.path.clone());
        }
        changed
    }

    pub fn has_other_secrets(&self, survey: &SurveyFinished) -> bool {
        survey.error.is_empty()
            && (survey.secret_names != self.secret_names.as_deref().unwrap_or_default()
                || survey.secret_hosts != self.secret_hosts)
    }

    /// The paths of the instruction files that exist.
    pub fn paths(&self) -> impl Iterator<Item = &String> {
        self.instructions.iter().filter(|(_, text)| !text.is_empty()).map(|(path, _)| path)
    }

    /// The key of every fact, with a folder's instructions before those of its subfolders.
    pub fn keys(&self) -> Vec<&str> {
        let mut paths = Vec::from_iter(self.instructions.keys().map(String::as_str));
        paths.sort_by_key(|path| path.matches('/').count());
        let system = (!self.system.is_empty()).then_some(SYSTEM);
        let secrets = self.secret_names.is_some().then_some(SECRETS);
        system.into_iter().chain(secrets).chain(paths).collect()
    }

    pub fn describe(&self, state: &State, key: &str) -> String {
        match (key, self.secret_names.as_deref().unwrap_or_default()) {
            (SYSTEM, _) => format!("Your sandbox, as it was first started:\n{}", self.system),
            (SECRETS, []) => "The sandbox no longer gets any secret variable.".into(),
            (SECRETS, names) => self.describe_secrets(names),
            (path, _) => instructions(path, &self.instructions[path], self.allowance(state, path)),
        }
    }

    fn describe_secrets(&self, names: &[String]) -> String {
        let mut text = format!(
            "These environment variables hold secrets. Use them by name, and do not print them: {}.",
            names.join(", ")
        );
        for (name, hosts) in &self.secret_hosts {
            text += &format!(
                "\n{name} works only in the headers of requests to {hosts}, as they are or by Basic \
                 authentication. It holds a dummy value, which the proxy replaces there and nowhere else."
            );
        }
        text
    }

    /// Every fact that still holds.
    pub fn reminders(&self, state: &State) -> Vec<String> {
        let holds = |key: &&str| self.instructions.get(*key).is_none_or(|text| !text.is_empty());
        self.keys().into_iter().filter(holds).map(|key| self.describe(state, key)).collect()
    }

    /// How many bytes of a file the model is given. The files before it take their shares first.
    fn allowance(&self, state: &State, path: &str) -> usize {
        let most = budget(state) / FILE_SHARE;
        let earlier = self.keys().into_iter().take_while(|key| *key != path);
        let sizes = earlier.filter_map(|key| Some(self.instructions.get(key)?.len().min(most)));
        most.min((budget(state) / TOTAL_SHARE).saturating_sub(sizes.sum()))
    }

    /// Returns the paths of the files that there were.
    pub fn remove_instructions(&mut self) -> Vec<String> {
        let paths = self.paths().cloned().collect();
        self.instructions.values_mut().for_each(String::clear);
        paths
    }
}

/// The model's input budget, in bytes.
fn budget(state: &State) -> usize {
    size::input_budget(state.model()) as usize * size::BYTES_PER_TOKEN
}

fn instructions(path: &str, text: &str, max_bytes: usize) -> String {
    if text.is_empty() {
        return format!("{path} is gone, and its instructions no longer apply.");
    }
    if max_bytes == 0 || text == READ_IT {
        return format!("{path} has the project's instructions for its folder. {READ_IT}");
    }
    let shown = &text[..text.floor_char_boundary(max_bytes)];
    let more =
        if shown.len() < text.len() { "\nIt goes on: read the file for the rest." } else { "" };
    format!(
        "The current instructions in {path}. Follow them in its folder and below, unless the user or \
         a subfolder's instructions say otherwise:\n{shown}{more}"
    )
}
