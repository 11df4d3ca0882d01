//! Follows a text's Markdown and quotation marks, to tell a tag that is used from one that is
//! mentioned. It reads each character once, so it works on a stream.

const FENCE_LENGTH: usize = 3;
const CODE_INDENT: usize = 4;

/// Where the next character falls.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    /// In a code block or a block quote.
    Block,
    /// After a backtick or a quotation mark that its line has not closed.
    Inline,
    LineStart,
    MidLine,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Quoting {
    pub previous: Option<char>,
    /// What opened the code block that the text is in.
    fence: Option<Run>,
    /// The backticks or tildes that were just read.
    run: Option<Run>,
    line: Line,
}

#[derive(Clone, Copy)]
struct Run {
    mark: char,
    length: usize,
    begins_line: bool,
}

#[derive(Clone, Copy, Default)]
struct Line {
    indent: usize,
    /// The first and last characters that are not white space.
    first: Option<char>,
    last: Option<char>,
    /// What opened the code span that the text is in.
    span: Option<Run>,
    in_string: bool,
    is_escaped: bool,
}

impl Quoting {
    pub fn push(&mut self, c: char) {
        match &mut self.run {
            Some(run) if run.mark == c => run.length += 1,
            _ => {
                self.end_run(c);
                if c == '`' || c == '~' {
                    let begins_line = self.line.first.is_none();
                    self.run = Some(Run { mark: c, length: 1, begins_line });
                }
            }
        }
        let line = &mut self.line;
        if c == '"' && !line.is_escaped && line.span.is_none() {
            line.in_string = !line.in_string;
        }
        line.is_escaped = c == '\\' && !line.is_escaped;
        if c == '\n' {
            self.fence = self.fence.or(line.span.filter(|run| run.length >= FENCE_LENGTH));
            *line = Line::default();
        } else if !c.is_whitespace() {
            line.first.get_or_insert(c);
            line.last = Some(c);
        } else if line.first.is_none() {
            line.indent += if c == '\t' { CODE_INDENT } else { 1 };
        }
        self.previous = Some(c);
    }

    fn end_run(&mut self, next: char) {
        let Some(run) = self.run.take() else { return };
        let closes = |open: Run| run.mark == open.mark && run.length >= open.length;
        match (self.fence, self.line.span) {
            (Some(fence), _) => {
                let stands_alone = next == '\n' || (run.begins_line && !next.is_alphanumeric());
                if closes(fence) && stands_alone {
                    self.fence = None;
                }
            }
            (None, Some(span)) if closes(span) => self.line.span = None,
            (None, None) if run.mark == '`' || run.length >= FENCE_LENGTH => {
                self.line.span = Some(run)
            }
            (None, _) => {}
        }
    }

    /// Where a tag would fall if it came next.
    pub fn place(mut self) -> Place {
        self.end_run('<');
        let Line { indent, first, span, in_string, .. } = self.line;
        let follows_quote = matches!(self.previous, Some('\'' | '‘' | '“'));
        match first {
            _ if self.fence.is_some() => Place::Block,
            Some('>') => Place::Block,
            None if indent >= CODE_INDENT => Place::Block,
            None => Place::LineStart,
            Some(_) if span.is_some() || in_string || follows_quote => Place::Inline,
            Some(_) => Place::MidLine,
        }
    }

    /// Whether a tag that came next would stand as a word of an unfinished sentence.
    pub fn is_mid_sentence(&self) -> bool {
        matches!(self.previous, Some(' ' | '(' | '*' | '/'))
            && !matches!(self.line.last, None | Some('.' | '!' | '?'))
    }
}

/// Whether the text after a tag goes on with a sentence, or the text ends there.
pub(super) fn continues_sentence(after: &str) -> bool {
    after.is_empty()
        || after.starts_with(['.', ',', ';', ':', ')', '*', '/'])
        || after.strip_prefix(' ').is_some_and(|word| word.starts_with(char::is_lowercase))
}
