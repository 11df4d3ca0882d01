//! Finds the name that a user probably meant, for "did you mean" hints.

/// The Jaro-Winkler similarity above which a name is worth suggesting.
const MIN_SIMILARITY: f64 = 0.8;

/// The known name that is most like `wrong`, if any is close. The known names must be lower case.
pub fn closest<'a>(wrong: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let wrong = wrong.to_lowercase();
    let scored = known.into_iter().map(|name| (strsim::jaro_winkler(&wrong, name), name));
    let (similarity, name) = scored.max_by(|a, b| a.0.total_cmp(&b.0))?;
    (similarity > MIN_SIMILARITY).then_some(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_similar_name_is_suggested() {
        let known = ["listen", "log-level"];
        assert_eq!(closest("LISEN", known), Some("listen"));
        assert_eq!(closest("zzz", known), None);
        assert_eq!(closest("listen", []), None);
    }
}
