//! The `glob` and `grep` tools.

use berth_api::sandbox::v1::{
    GlobRequest, GlobResponse, GrepMatch, GrepMode, GrepRequest, SearchNote, SearchProblem,
};
use berth_machine::ToolOutput;
use berth_machine::tools::files::{Glob, Grep, OutputMode};

use super::{Call, missed_name};
use crate::fleet::CallError;

/// The mark that the sandbox puts where it has truncated a long line.
const CUT: char = '…';
/// How many files a note names beside matches. With no matches, it names all that the sandbox does.
const MAX_NAMED_BESIDE_MATCHES: usize = 10;

pub async fn glob(call: &Call<'_>, glob: &Glob) -> Result<ToolOutput, CallError> {
    let found = find_files(call, glob, &glob.pattern).await?;
    let mut notes = notes(&found.notes, found.paths.is_empty());
    if found.truncated {
        notes.push("There are more matches; narrow the search.".into());
    }
    if found.paths.is_empty()
        && let Some(loose) = missed_name::loosened(&glob.pattern)
        && let Ok(near) = find_files(call, glob, &loose).await
    {
        notes.extend(missed_name::near_match(&glob.pattern, &near.paths));
    }
    Ok(ToolOutput::ok(listing(found.paths, &notes)))
}

async fn find_files(
    call: &Call<'_>,
    glob: &Glob,
    pattern: &str,
) -> Result<GlobResponse, CallError> {
    let request = GlobRequest {
        sandbox_id: call.run.sandbox.sandbox_id.clone(),
        pattern: pattern.into(),
        path: glob.path.clone().unwrap_or_default(),
        skip_ignored: glob.no_ignore != Some(true),
    };
    let found = call.send(request, |mut client, request| async move { client.glob(request).await });
    Ok(found.await?.into_inner())
}

pub async fn grep(call: &Call<'_>, grep: &Grep) -> Result<ToolOutput, CallError> {
    let [lines_before, lines_after] = grep.context_lines().map(u32::cast_signed);
    let mode = match grep.output_mode.unwrap_or_default() {
        OutputMode::Content => GrepMode::Unspecified,
        OutputMode::FilesWithMatches => GrepMode::Files,
        OutputMode::Count => GrepMode::Counts,
    };
    let request = GrepRequest {
        sandbox_id: call.run.sandbox.sandbox_id.clone(),
        pattern: grep.pattern.clone(),
        path: grep.path.clone().unwrap_or_default(),
        skip_ignored: grep.no_ignore != Some(true),
        ignore_case: grep.ignore_case.unwrap_or(false),
        lines_before,
        lines_after,
        glob: grep.glob.clone().unwrap_or_default(),
        file_type: grep.file_type.clone().unwrap_or_default(),
        mode: mode.into(),
        limit: grep.head_limit.unwrap_or(0).try_into().unwrap_or(i32::MAX),
    };
    let found = call
        .send(request, |mut client, request| async move { client.grep(request).await })
        .await?
        .into_inner();
    let mut notes = notes(&found.notes, found.matches.is_empty());
    if found.truncated {
        notes.push("There are more matches; narrow the search, or raise any head_limit.".into());
    }
    if found.matches.is_empty() && (grep.pattern.contains(r"\n") || grep.pattern.contains('\n')) {
        notes.push("A match cannot span lines; search for one of them, with -A or -B.".into());
    }
    if mode != GrepMode::Unspecified {
        let entry = |file: GrepMatch| match mode {
            GrepMode::Counts => format!("{}:{}", file.path, file.count),
            _ => file.path,
        };
        return Ok(ToolOutput::ok(listing(found.matches.into_iter().map(entry).collect(), &notes)));
    }

    let (mut exact, mut shown) = (Vec::new(), Vec::new());
    let neighbours = found.matches.chunk_by(|one, next| {
        one.path == next.path && one.line_number.saturating_add(1) == next.line_number
    });
    // The limit may have cut off a group's match, and with it the only mention of its file.
    for matches in neighbours.filter(|group| group.iter().any(|line| !line.is_context)) {
        if lines_before + lines_after > 0 && !exact.is_empty() {
            exact.push("--".into());
            shown.push("--".into());
        }
        // Neighbouring lines are masked together, since a secret may span them.
        let lines = Vec::from_iter(matches.iter().map(|found| found.line.as_str()));
        for (found, masked) in matches.iter().zip(call.job.secrets.mask.lines(&lines, CUT)) {
            let place = place(found, grep.line_numbers.unwrap_or(true));
            exact.push(format!("{place}{}", found.line));
            shown.push(place + &masked);
        }
    }
    let mut output = ToolOutput::ok(listing(exact, &notes));
    call.set_masked_text(&mut output, listing(shown, &notes));
    Ok(output)
}

/// Only a match has its path. On each line of context too, paths would fill half of the result.
fn place(found: &GrepMatch, has_number: bool) -> String {
    let GrepMatch { path, line_number, .. } = found;
    match (found.is_context, has_number) {
        (false, true) => format!("{path}:{line_number}:"),
        (false, false) => format!("{path}:"),
        (true, true) => format!("{line_number}-"),
        (true, false) => "-".into(),
    }
}

fn notes(notes: &[SearchNote], found_nothing: bool) -> Vec<String> {
    let most = if found_nothing { usize::MAX } else { MAX_NAMED_BESIDE_MATCHES };
    let describe = |note: &SearchNote| {
        let named = &note.paths[..note.paths.len().min(most)];
        let mut paths = named.join(", ");
        if let more @ 1.. = note.count.saturating_sub(named.len() as i64) {
            paths += &format!(" and {more} more");
        }
        match note.problem() {
            SearchProblem::Binary => {
                format!("Skipped as binary (grep -a in bash searches them): {paths}")
            }
            SearchProblem::Unreadable => format!("Skipped as unreadable: {paths}"),
            SearchProblem::Special => {
                format!("Skipped as links or special files (pass a link as path): {paths}")
            }
            SearchProblem::NotUtf8 => format!("Not UTF-8, so only ASCII text can match: {paths}"),
            SearchProblem::IgnoredMatch => {
                format!("Only ignored files match, such as {paths}. Set no_ignore to see them.")
            }
            SearchProblem::Ignored => format!("Ignored (set no_ignore to search them): {paths}"),
            SearchProblem::Unspecified => format!("Skipped: {paths}"),
        }
    };
    notes.iter().map(describe).collect()
}

fn listing(mut lines: Vec<String>, notes: &[String]) -> String {
    if lines.is_empty() {
        lines.push("[No matches.]".into());
    }
    lines.extend(notes.iter().map(|note| format!("[{note}]")));
    lines.join("\n")
}
