"""What was saved, by any release or by an upstream, resumes the same run."""
