import { LabIcon } from '@jupyterlab/ui-components';

/** An eye whose pupil is a graph node. */
export const icon = new LabIcon({
  name: 'gradwatch:icon',
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">
    <g class="jp-icon3 jp-icon-selectable" fill="#616161">
      <path fill-rule="evenodd" d="M1 12Q5.5 4.5 12 4.5T23 12Q18.5 19.5 12 19.5T1 12Zm2.4 0Q7 17.5 12 17.5T20.6 12Q17 6.5 12 6.5T3.4 12Z"/>
      <rect x="8.5" y="8.5" width="7" height="7" rx="2"/>
    </g>
  </svg>`,
});
