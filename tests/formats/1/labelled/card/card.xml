<?xml version="1.0" encoding="UTF-8"?>
<testsuites tests="7" failures="0" errors="0">
  <testsuite tests="7" failures="0" errors="0" name="1 run in 'samples.npz' under the checkpoint policy, measured with classifier; trial 1 of 10">
    <testcase classname="ganaudit.holdout" name="finite">
      <system-out>No NaN or infinity in weights or samples.</system-out>
    </testcase>
    <testcase classname="ganaudit.holdout" name="holdout_integrity">
      <system-out>samples: 8 of 2,000 samples (0.40%) are flagged as copies of 7 held-out images, where chance flags 0.20% of real images.</system-out>
    </testcase>
    <testcase classname="ganaudit.holdout" name="precision">
      <system-out>samples: precision (classifier) 0.90, where real data reaches 0.90 and the limit is 0.60.</system-out>
    </testcase>
    <testcase classname="ganaudit.holdout" name="recall">
      <system-out>samples: recall (classifier) 0.91, where real data reaches 0.89 and the limit is 0.45.</system-out>
    </testcase>
    <testcase classname="ganaudit.holdout" name="concentration">
      <system-out>samples: effective neighbours (classifier) 571, where real data reaches 564 and the limit is 188.</system-out>
    </testcase>
    <testcase classname="ganaudit.holdout" name="memorisation">
      <system-out>samples: 4 of 2,000 samples (0.20%) are flagged as copies of 4 training images, where chance flags 0.20% of real images.</system-out>
    </testcase>
    <testcase classname="ganaudit.holdout" name="mode_coverage">
      <system-out>samples: shirt is 8.9% of the samples, against 9.9% of the training set; the limit is 5.0%.</system-out>
    </testcase>
  </testsuite>
</testsuites>
