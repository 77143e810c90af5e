import { useState } from 'preact/hooks';
import { useLabels, useViewer } from './context';
import { Lanes, Legend } from './Lanes';
import { Operations } from './Operations';
import { Tabs } from './parts';

export function History() {
  const labels = useLabels();
  const { report } = useViewer();
  const tabs = { lanes: labels.history, operations: labels.operations(report.operations.length) };
  const [tab, setTab] = useState<keyof typeof tabs>('lanes');
  return (
    <div class="gw-history">
      <Tabs label={labels.historyTabs} tabs={tabs} current={tab} onChoose={setTab}>
        {tab === 'lanes' && <Legend />}
      </Tabs>
      <div role="tabpanel" aria-label={tabs[tab]}>
        {tab === 'lanes' ? <Lanes /> : <Operations />}
      </div>
    </div>
  );
}
