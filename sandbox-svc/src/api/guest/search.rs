//! Finds files by name and lines by content.

use berth_api::sandbox::v1 as api;
use berth_shared::status;
use berth_wire::message::{Call, GrepMode, GrepOptions, Hit, MAX_NOTES, Problem, Search};
use tonic::Status;

use super::fields;
use super::files::require_current_guest;
use crate::link::Link;

const MAX_HITS: usize = 1000;
const MAX_CONTEXT_LINES: u32 = 1000;
const MAX_PATTERN_BYTES: usize = 16 << 10;

struct Found {
    hits: Vec<Hit>,
    truncated: bool,
    notes: Vec<api::SearchNote>,
}

pub async fn glob(link: &Link, request: api::GlobRequest) -> Result<api::GlobResponse, Status> {
    let search = search(link, request.pattern, request.path, request.skip_ignored, MAX_HITS)?;
    let Found { hits, truncated, notes } = find(link, Call::Glob(search), MAX_HITS).await?;
    let paths = hits.into_iter().map(|hit| hit.path).collect();
    Ok(api::GlobResponse { paths, truncated, notes })
}

pub async fn grep(link: &Link, request: api::GrepRequest) -> Result<api::GrepResponse, Status> {
    let mode = match api::GrepMode::try_from(request.mode) {
        Ok(api::GrepMode::Unspecified) => GrepMode::Lines,
        Ok(api::GrepMode::Files) => GrepMode::Files,
        Ok(api::GrepMode::Counts) => GrepMode::Counts,
        Err(error) => return Err(status::invalid("mode", error)),
    };
    let options = GrepOptions {
        ignore_case: request.ignore_case,
        lines_before: context_lines("lines_before", request.lines_before)?,
        lines_after: context_lines("lines_after", request.lines_after)?,
        glob: fields::text("glob", request.glob, MAX_PATTERN_BYTES)?,
        file_type: fields::text("file_type", request.file_type, MAX_PATTERN_BYTES)?,
        mode: mode.into(),
    };
    if options != GrepOptions::default() {
        require_current_guest(link, "search with only a pattern and a path")?;
    }
    let limit = match fields::count("limit", request.limit.into())? {
        0 => MAX_HITS,
        limit => MAX_HITS.min(limit as usize),
    };
    let search = search(link, request.pattern, request.path, request.skip_ignored, limit)?;
    let call = Call::Grep(Search { options, ..search });
    let Found { hits, truncated, notes } = find(link, call, limit).await?;
    let found = |hit: Hit| api::GrepMatch {
        path: hit.path,
        line_number: hit.line_number.cast_signed(),
        line: hit.line,
        is_context: hit.is_context,
        count: hit.count.cast_signed(),
    };
    Ok(api::GrepResponse { matches: hits.into_iter().map(found).collect(), truncated, notes })
}

fn context_lines(field: &str, lines: i32) -> Result<u32, Status> {
    match u32::try_from(lines) {
        Ok(lines @ ..=MAX_CONTEXT_LINES) => Ok(lines),
        _ => Err(status::invalid(field, format!("{lines} is not from 0 to {MAX_CONTEXT_LINES}"))),
    }
}

/// Asks for one hit more than `limit`, to learn whether there are more.
fn search(
    link: &Link,
    pattern: String,
    path: String,
    skip_ignored: bool,
    limit: usize,
) -> Result<Search, Status> {
    Ok(Search {
        pattern: fields::text("pattern", fields::required("pattern", pattern)?, MAX_PATTERN_BYTES)?,
        path: fields::folder(link, "path", path)?,
        limit: limit as u32 + 1,
        skip_ignored,
        options: GrepOptions::default(),
    })
}

async fn find(link: &Link, call: Call, limit: usize) -> Result<Found, Status> {
    let (all, is_cut) = link.call(call).await?.receive_list::<Hit>(MAX_NOTES + limit).await?;
    let (noted, mut hits): (Vec<_>, Vec<_>) = all.into_iter().partition(|it| it.problem.is_some());
    let truncated = is_cut || hits.len() > limit;
    hits.truncate(limit);
    let note = |files: &[Hit]| api::SearchNote {
        problem: problem(files[0].problem()).into(),
        paths: files.iter().map(|file| file.path.clone()).collect(),
        count: files[0].count.cast_signed(),
    };
    let notes = noted.chunk_by(|one, next| one.problem == next.problem).map(note).collect();
    Ok(Found { hits, truncated, notes })
}

fn problem(problem: Problem) -> api::SearchProblem {
    match problem {
        Problem::Unreadable => api::SearchProblem::Unreadable,
        Problem::Binary => api::SearchProblem::Binary,
        Problem::Special => api::SearchProblem::Special,
        Problem::NotUtf8 => api::SearchProblem::NotUtf8,
        Problem::IgnoredMatch => api::SearchProblem::IgnoredMatch,
        Problem::Ignored => api::SearchProblem::Ignored,
    }
}
