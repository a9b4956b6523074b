//! Runs whose nodes are checked against exact arithmetic.

use super::{Harness, Which};
use crate::case::{Case, Run, cost, rules};
use crate::error::Result;
use crate::result::{Audit, Auditing, Comparison, Failure, KeptRows, Operation, Scores, Verdict};
use crate::target::RunOptions;

/// On a device an audit can take a hundred times as long as its run. A search has better uses for more than this.
const MOST_DEVICE_AUDIT_SECONDS: f64 = 2.0;

impl Harness {
    /// Whether a search can afford a second opinion on a difference that is within its limit.
    pub fn is_worth_auditing(&self, case: &Case, comparison: &Comparison) -> Result<bool> {
        let (facts, chunks) = (self.facts(&case.a.model)?, comparison.a.summary.chunks.len());
        let sides = [&case.a, &case.b].into_iter().zip(&self.builds);
        let on_device = sides.filter(|(run, build)| build.capabilities().uses_gpu(&run.side));
        let seconds: f64 = on_device.map(|(run, _)| cost::device_audit_seconds(run, &facts, chunks)).sum();
        Ok(comparison.b.audit.is_none() && seconds <= MOST_DEVICE_AUDIT_SECONDS)
    }

    /// Why this run's nodes can't be seen, if they can't.
    pub fn audit_obstacle(&self, which: Which, run: &Run) -> Option<String> {
        match self.builds[which as usize].capabilities().tracing {
            true => rules::audit_obstacle(&run.side.knobs),
            false => Some("an audit needs the library engine, since llama-perplexity doesn't show its tensors".into()),
        }
    }

    /// One run in a fresh context, with the [audit](Scores::audit) of its nodes where the engine can see them.
    pub fn audit(&mut self, which: Which, run: &Run, auditing: Auditing) -> Result<Result<Scores, Failure>> {
        let options = RunOptions { auditing: Some(auditing), ..RunOptions::fresh(KeptRows::Nothing) };
        Ok(self.run_keeping(which, run, options)?.map(|kept| kept.scores))
    }

    /// `None` where the engine can't see the nodes, or the run fails.
    fn audit_of(&mut self, which: Which, run: &Run, auditing: Auditing) -> Result<Option<Audit>> {
        if self.audit_obstacle(which, run).is_some() {
            return Ok(None);
        }
        Ok(self.audit(which, run, auditing)?.ok().and_then(|scores| scores.audit))
    }

    /// A second opinion on a difference. It is `wrong` if a node is, and the other side doesn't share that.
    pub fn audit_sides(&mut self, case: &Case, comparison: &mut Comparison) -> Result<()> {
        comparison.a.audit = self.audit_of(Which::A, &case.a, Auditing::Nodes)?.as_ref().map(Audit::summary);
        comparison.b.audit = self.audit_of(Which::B, &case.b, Auditing::Nodes)?.as_ref().map(Audit::summary);
        if comparison.wrong_node().is_some() {
            comparison.verdict = comparison.verdict.max(Verdict::Wrong);
        }
        Ok(())
    }

    /// For a `kernels` case whose nodes are right, and whose logits differ all the same.
    pub(super) fn audit_fusion(&mut self, case: &Case, comparison: &mut Comparison) -> Result<()> {
        let fused = self.audit_of(Which::B, &case.b, Auditing::Fusion)?.map(|audit| audit.summary().worst);
        if let Some((summary, fused)) = comparison.b.audit.as_mut().zip(fused.flatten()) {
            summary.wrong.extend(fused.is_wrong().then(|| fused.kernel()));
            summary.worst = summary.worst.take().filter(|worst| worst.excess() >= fused.excess()).or(Some(fused));
        }
        Ok(())
    }

    /// The run's first wrong node, if it has one.
    pub fn export(&mut self, which: Which, run: &Run) -> Result<Option<Operation>> {
        let exported = self.audit_of(which, run, Auditing::Export)?.and_then(|audit| audit.export);
        let mut threads = vec![run.side.knobs.threads(), run.side.knobs.batch_threads()];
        threads.dedup();
        let variables = run.side.environment();
        Ok(exported.map(|(operation, data)| Operation { threads, variables, data: data[..].into(), ..operation }))
    }
}
