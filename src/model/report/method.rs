//! Says in words how a model was fitted.

use crate::{
    base::text::{option_value, significant, with_noun},
    model::{
        Model,
        options::{Folding, Options, Span, StandardErrors, StartValue, Step, Strength, Window},
    },
    numeric::{
        fits::{Declaration, Feature},
        inference::adjust::Adjust,
        spec::Folds,
    },
};

impl Model {
    /// The headings and descriptions of the report's section on the method.
    pub(super) fn method(&self) -> Vec<(&'static str, String)> {
        let (options, plan) = (&self.options, self.plan());
        let (formula, estimator) = (&plan.formula, self.settings.spec.estimator());
        let declaration = estimator.declaration();
        let each = [formula.each.is_some().then_some("candidate"), (formula.targets.len() > 1).then_some("target")];
        let each = plan.keys.iter().map(|&need| plan.names[need].as_str()).chain(each.into_iter().flatten());
        let effect =
            |columns: &Vec<usize>| Vec::from_iter(columns.iter().map(|&need| plan.names[need].as_str())).join("^");
        let instrumented = (0..formula.terms.len())
            .filter(|&term| formula.instrumenting.iter().any(|own| own.instrumented.contains(&formula.terms[term])));
        let kind = if formula.instrumenting.is_some() {
            "two-stage least squares".to_owned()
        } else {
            estimator.description()
        };
        let method = [
            ("Model", Some(kind)),
            ("One for each", list(each)),
            ("Absorbed", list(formula.effects.iter().filter(|_| formula.absorbs()).map(effect))),
            ("Random", list(formula.random.iter().map(|part| formula.label_of_random(part)))),
            ("Instrumented", list(instrumented.map(|term| formula.label_of(term)))),
            ("Weights", options.weights.clone()),
            ("Starts", list(options.start.iter().map(start))),
            ("Bounds", list(bounds(options))),
            ("Penalty", penalty(options)),
            ("Folds", folds(options)),
            ("Window", window(options)),
            ("Lags", options.panel.as_ref().map(|panel| format!("within each {panel}"))),
            ("Errors", Some(errors(options, &declaration))),
            (
                "Intervals",
                declaration.supports(Feature::Tests).then(|| format!("{}%", option_value(100.0 * options.level))),
            ),
            ("Scale", options.exponentiate.then(|| "this page has the logarithms of the tables’ estimates".to_owned())),
            ("Adjusted p", options.adjust.map(|method| adjustment(method).to_owned())),
            ("Permutations", permutations(options, formula.targets.len())),
            ("Pooling", options.pool.then(|| "over the groups, by REML".to_owned())),
            (
                "Mean",
                options
                    .lags
                    .filter(|_| self.is_about_average() && !options.pool)
                    .map(|lags| format!("Fama-MacBeth, Newey-West with {}", with_noun(lags, "lag"))),
            ),
        ];
        method.into_iter().filter_map(|(subject, text)| Some((subject, text?))).collect()
    }
}

fn list(items: impl IntoIterator<Item = impl Into<String>>) -> Option<String> {
    let items: Vec<String> = items.into_iter().map(Into::into).collect();
    (!items.is_empty()).then(|| items.join(", "))
}

fn start((parameter, start): &(String, StartValue)) -> String {
    match start {
        StartValue::Number(value) => format!("{parameter} = {}", option_value(*value)),
        StartValue::Column(column) => format!("{parameter} from {column}"),
    }
}

fn bounds(options: &Options) -> impl Iterator<Item = String> {
    [(&options.lower, '≥'), (&options.upper, '≤')].into_iter().flat_map(|(bounds, sign)| {
        bounds.iter().map(move |(parameter, bound)| format!("{parameter} {sign} {}", option_value(*bound)))
    })
}

fn penalty(options: &Options) -> Option<String> {
    let strength = options.strength().map(|(name, strength)| {
        let name = name.replace('_', " ");
        match strength {
            Strength::Grid => format!("{name} with each fit’s own alpha"),
            Strength::Fixed(_) => format!("{name} with alpha {strength}"),
            Strength::List(_) => format!("{name} with each fit’s own alpha among {strength}"),
        }
    });
    let parts = [
        strength,
        options.elastic_net.as_ref().map(|_| format!("L1 ratio {}", option_value(options.l1_ratio_or_default()))),
        options.standardize.then(|| "on standardised terms".to_owned()),
        options.non_negative.then(|| "no slope below zero".to_owned()),
    ];
    list(parts.into_iter().flatten())
}

fn folds(options: &Options) -> Option<String> {
    Some(match (options.cross_validation()?, &options.folds, &options.order) {
        (_, Some(Folding::Column(column)), _) => format!("one for each {column}"),
        (Folds::Runs(count), _, Some(order)) => format!("{count} runs of {order}"),
        (Folds::Dealt { count, seed }, ..) => format!("{count}, dealt with the seed {seed}"),
        _ => "one for each row".to_owned(),
    })
}

fn window(options: &Options) -> Option<String> {
    let span = |span: Span| match span {
        Span::Rows(rows) => with_noun(option_value(rows), "row"),
        Span::Seconds(seconds) => {
            let units = [(86_400.0, "day"), (3600.0, "hour"), (60.0, "minute")];
            let (size, unit) = units.into_iter().find(|(size, _)| seconds % size == 0.0).unwrap_or((1.0, "second"));
            with_noun(option_value(seconds / size), unit)
        }
    };
    let length = match options.window? {
        Window::Rows(rows) => format!("the last {}", span(Span::Rows(rows as f64))),
        Window::Seconds(seconds) => format!("the last {}", span(Span::Seconds(seconds))),
        Window::Months(months) => format!("the last {}", with_noun(months, "month")),
        Window::Expanding => "all rows so far".to_owned(),
    };
    let parts = [
        Some(format!("{length} by {}", options.order.as_ref()?)),
        options.step.map(|step| {
            let (count, noun) = match step {
                Step::Rows(rows) => (rows, "row"),
                Step::Days(days) if days.is_multiple_of(7) => (days / 7, "week"),
                Step::Days(days) => (days, "day"),
                Step::Months(months) => (months, "month"),
            };
            format!("fitted every {}", if count == 1 { noun.to_owned() } else { with_noun(count, noun) })
        }),
        options.min_rows.map(|rows| format!("at least {rows} usable")),
        options.half_life.map(|own| format!("with a half-life of {}", span(own))),
    ];
    list(parts.into_iter().flatten())
}

fn errors(options: &Options, declaration: &Declaration) -> String {
    match options.se {
        _ if !declaration.supports(Feature::Tests) => "none, so no intervals or tests".to_owned(),
        StandardErrors::Hc2 if !options.cluster.is_empty() => format!("CR2, clustered by {}", options.cluster[0]),
        StandardErrors::Ar1 => "classical, with the rows that count under AR(1) residuals".to_owned(),
        _ if !options.cluster.is_empty() => format!("clustered by {}", options.cluster.join(" and ")),
        _ if options.moderate => "moderated by a prior from all fits".to_owned(),
        StandardErrors::Classical => declaration.default_errors.unwrap_or("classical").to_owned(),
        StandardErrors::NeweyWest => {
            format!(
                "Newey-West{}",
                options.lags.map_or(String::new(), |lags| format!(" with {}", with_noun(lags, "lag")))
            )
        }
        kind => format!("robust ({})", format!("{kind:?}").to_uppercase()),
    }
}

fn adjustment(method: Adjust) -> &'static str {
    match method {
        Adjust::Bh => "false discovery rate (Benjamini-Hochberg)",
        Adjust::By => "false discovery rate (Benjamini-Yekutieli)",
        Adjust::Holm => "chance of any false discovery (Holm)",
        Adjust::Bonferroni => "chance of any false discovery (Bonferroni)",
    }
}

fn permutations(options: &Options, targets: usize) -> Option<String> {
    let shuffles = options.permutations?;
    let least = significant(1.0 / (shuffles + 1) as f64, 2);
    let family = if targets > 1 { "; family p allows for a group’s targets" } else { "" };
    Some(format!("{}, so p is at least {least}{family}", with_noun(shuffles, "shuffle")))
}
